"""Low-bit weights, activations and state. `formats`, `rho_spec` and `report` import no framework."""
