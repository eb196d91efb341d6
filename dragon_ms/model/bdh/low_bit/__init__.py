"""Low-bit weights, activations and state. `formats` and `report` import no framework."""
