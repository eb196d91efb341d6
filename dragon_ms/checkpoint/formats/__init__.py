"""Weights in other programs' formats, and packed ones."""
