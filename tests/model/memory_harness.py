"""One memory on its own, in any form, on NumPy arrays."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from dragon_ms.config import parse_model_settings
from dragon_ms.model import import_cells
from dragon_ms.model.weights import initial_weight
from dragon_ms.ops.backends import new_backend
from dragon_ms.ops.bdh.encode import EncodeSpec
from tests.ops.state_space.runs import tensors

HEADS = {"d_state": 6, "headdim": 5, "ngroups": 2}
MEMORIES = {
    "rwkv8": {"sequence_kernel": "rwkv8_state_space"},
    "mamba1": {"sequence_kernel": "mamba1_selective_scan", "mamba": {"d_state": 5, "dt_rank": 2}},
    "mamba2": {"sequence_kernel": "mamba2_state_space_duality", "mamba": HEADS},
    "mamba3": {"sequence_kernel": "mamba3_state_space_duality", "mamba": {**HEADS, "rope_fraction": 1}},
}
SHAPE = {"n_layer": 2, "n_embd": 10, "n_head": 2, "latent_total": 40, "vocab_size": 16}


def model_keys(memory, **mamba):
    return {**SHAPE, **MEMORIES[memory], "mamba": MEMORIES[memory].get("mamba", {}) | mamba}


def settings_of(memory, **mamba):
    return parse_model_settings(model_keys(memory, **mamba))


def shaken_weights(settings):
    """The memory's weights, moved far enough from their first values that no two are alike."""
    rng, names = np.random.default_rng(0), list(settings.memory.weights(settings))
    weights = {name: initial_weight(settings, name, seed=0) for name in names}
    if not settings.memory.shared_read:
        weights["encoder"] = np.zeros((settings.n_head, settings.n_embd, settings.latent_per_head))
    return {name: (value + rng.normal(0, 0.2, value.shape)).astype(np.float32) for name, value in weights.items()}


class Harness(nn.Cell):
    """(u, resets, lengths, *state) to (a, *state). A memory that reads x gets it from `encoder`."""

    def __init__(self, settings, weights, form):
        super().__init__(auto_prefix=False)
        parameters = {name: ms.Parameter(ms.Tensor(value), name) for name, value in weights.items()}
        backend = new_backend(fused_kernels=form == "native")
        self.weights, self.encoder = ms.ParameterTuple(parameters.values()), parameters.get("encoder")
        import_cells()
        self.memory = settings.memory.cell(settings, parameters, backend)
        self.encode = backend.build(
            EncodeSpec(heads=settings.n_head, width=settings.n_embd, neurons=settings.latent_per_head)
        )
        assert set(backend.chosen.values()) == {form}

    def construct(self, u, resets, lengths, *state):
        x = None if self.encoder is None else self.encode(u, self.encoder)[0]
        a, state = self.memory(x, u, state or None, None, resets, lengths)
        return (a, *(state or ()))

    def outputs(self, *arguments):
        return [output.asnumpy() for output in self(*tensors(arguments))]

    def gradients(self, seeds, *arguments):
        """Of the weights in their order, of u, and of the state's tensors."""
        differentiate = ops.GradOperation(get_all=True, get_by_list=True, sens_param=True)(self, self.weights)
        (d_u, _, _, *d_state), d_weights = differentiate(*tensors(arguments), tensors(seeds))
        return [gradient.asnumpy() for gradient in (*d_weights, d_u, *d_state)]
