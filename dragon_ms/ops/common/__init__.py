"""The operators that every architecture uses."""
