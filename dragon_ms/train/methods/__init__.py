"""Training methods that act around the update."""
