"""Triton kernels on Ascend, and the means to check them without a device.

An operator's Triton form is a function of a `Runner` and tensors: it allocates its outputs and launches kernels.
The same function runs on a device (`device`), in Triton's interpreter (`interpreter`), as the Ascend compiler's
output (`simulator`), and on shapes alone (`runner.Tracer`).

`binding` puts those functions into graphs. `referee` chooses among the forms on a device, by a `trial` of each.
`checks` runs the calls of `suite` without one.
"""
