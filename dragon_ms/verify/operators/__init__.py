"""Each operator's implementations against its float64 reference."""
