"""Pipeline parallelism: the stages' layers, the micro-batches, and what crosses between stages."""
