"""MindSpore's strategy files: which rank holds which slice."""
