"""One token a row through a whole BDH layer with linear attention, in C++ and outside any graph: see `step.h`."""

NORM_CODES = {"layer_norm": 0, "rms_norm": 1, "dynamic_tanh": 2, "derf": 3}
