"""The operators of a BDH layer."""
