"""What operators are made of: logical axes, products, scans, masks and the references' conventions."""
