"""The connectors' weights and work. One set of weights serves all layers."""

import numpy as np

from dragon_ms.config.model.bdh import BDHSettings
from dragon_ms.config.model.connectors import BlockAttentionResidual, DepthAttention
from dragon_ms.model.bdh.connectors.history import History
from dragon_ms.model.declarations import WeightSpec, filled

_OFF, _ON = -8.0, 2.0  # logits
_NEARLY_SHUT = -4.59512  # the logit of 0.01


def depth_attention(settings: BDHSettings) -> DepthAttention:
    """The table of the chosen kind of attention residual."""
    return getattr(settings, settings.residual_connector)


def projects_summaries(table: DepthAttention) -> bool:
    return isinstance(table, BlockAttentionResidual) and table.summary_mode == "learned_projection"


def _matrix(value: np.ndarray) -> WeightSpec:
    return WeightSpec(value.shape, "__", lambda _: value)


def _mhc_weights(settings: BDHSettings) -> dict[str, WeightSpec]:
    mhc, width = settings.mhc, settings.n_embd
    streams, first = mhc.num_streams, mhc.layers(settings.n_layer).start
    stay = np.where(np.eye(streams), 0, _OFF)
    one_stream = filled((mhc.views, streams), "__", np.where(np.arange(streams) == first % streams, _ON, _OFF))
    specs = {"h_pre_logits": one_stream}
    if mhc.add_branch_out_to_residual:
        specs["h_post_logits"] = one_stream
        if not mhc.is_dynamic:
            specs["h_res_logits"] = filled(stay.shape, "__", stay)
    if mhc.is_dynamic:
        for name, bias in {"alpha": np.zeros(streams), "beta": np.zeros(streams), "carry": stay.ravel()}.items():
            specs[f"{name}_weight"] = _matrix(np.zeros((streams * width, bias.size)))
            specs[f"{name}_bias"] = filled(bias.shape, "_", bias)
            specs[f"{name}_dynamic_gate"] = filled((1,), "_", _NEARLY_SHUT)
        if streams > 1:
            spread = np.outer((np.arange(streams) - (streams - 1) / 2) / streams, np.arange(width) % 7 / 6 - 0.5)
            specs["stream_bootstrap_bias"] = filled(spread.shape, "__", 0.001 * spread)
    return specs


def _attention_weights(settings: BDHSettings) -> dict[str, WeightSpec]:
    table, width = depth_attention(settings), settings.n_embd
    heads, identity = table.heads(width), WeightSpec((width, width), "__", lambda _: np.eye(width))
    names = ["key_proj", "value_proj", "out_proj", *["summary_proj"] * projects_summaries(table)]
    gains = {"query": filled((heads, width // heads), "__", 0), "mix_gate": filled((1,), "_", 0)}
    return gains | dict.fromkeys(names, identity)


def weights(settings: BDHSettings) -> dict[str, WeightSpec]:
    name = settings.residual_connector
    if name not in settings.variants:
        return {}
    specs = _mhc_weights(settings) if name == "mhc" else _attention_weights(settings)
    return {f"{name}.{key}": spec for key, spec in specs.items()}


def flops_per_token(settings: BDHSettings, layer: int) -> int:
    """The connector's matrix products in one layer."""
    name, width = settings.residual_connector, settings.n_embd
    if name == "vanilla" or not settings.has(name, layer):
        return 0
    if name == "mhc":
        streams = settings.mhc.num_streams
        coefficients = streams * (streams + 2 * settings.mhc.views)
        return 2 * width * coefficients * (1 + streams * settings.mhc.is_dynamic)
    table = depth_attention(settings)
    history = History.of(table)
    candidates, summaries = len(history.candidates(layer)), len(history.blocks(layer))
    return 2 * width**2 * (2 * candidates + 1 + summaries * projects_summaries(table)) if candidates > 1 else 0
