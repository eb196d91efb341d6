"""The Triton kernels without a device: interpreted, compiled, and run as compiled."""
