"""Fan-out, fast steps and the extra memories. `spec` declares their state without a framework."""
