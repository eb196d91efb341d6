"""One optimizer update: the host's side, and the graphs that it runs."""
