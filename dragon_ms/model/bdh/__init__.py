"""BDH: its layer, its memories and its variants."""
