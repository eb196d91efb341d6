"""The Cells of the variants and the residual connectors that `config/model/` declares."""
