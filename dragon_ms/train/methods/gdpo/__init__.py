"""GDPO: fine-tuning on groups of the model's own continuations, with two rewards that are normalised separately."""
