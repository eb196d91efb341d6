"""One folder a kind of device: how its implementations are bound into graphs, and chosen."""
