"""`model.model_config`: the settings of each architecture, and of BDH's parts."""
