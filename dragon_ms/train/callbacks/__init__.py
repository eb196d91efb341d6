"""What watches a run, and reports on it."""
