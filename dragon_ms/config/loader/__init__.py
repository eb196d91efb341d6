"""The machinery that turns YAML into sections. It knows no setting by name."""
