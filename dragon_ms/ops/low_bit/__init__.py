"""The operators of a low-bit BDH layer."""
