"""The operators of the state-space memories."""
