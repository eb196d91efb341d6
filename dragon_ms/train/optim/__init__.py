"""From a gradient to an update: optimizers, rates and the loss scale."""
