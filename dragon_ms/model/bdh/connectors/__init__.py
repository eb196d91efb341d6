"""Residual connectors: what stands between one layer and the next. `spec` and `history` import no framework.

A connector wraps a layer and is called like one. The stream between its layers is its own: [B, T, streams, D], or a
tuple of tensors [B, T, D]. The first of them takes a plain z, and the last gives one.
"""
