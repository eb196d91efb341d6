"""A run's `output_dir`: its names, its metrics and its logs."""
