"""Marks the activations that the backward pass computes again instead of keeping."""

from mindspore import nn

from dragon_ms.parallel.layout import Layout
from dragon_ms.parallel.sharding import tagged_primitives

# Products are costly, and a ReLU would only trade its output for its input.
_KEPT_BY_SELECTION = ("MatMul", "BatchMatMul", "Custom", "Morph", "ReLU")
_WIDE_AXES = "nkf"
_STREAM = "bsd"


def mark_recomputation(layers: nn.CellList, layout: Layout) -> None:
    for layer in layout.recomputed:
        layers[layer].recompute()
        if layout.stages == 1:
            _keep_only_the_stream(layers[layer])
    for layer in set(range(len(layers))) - layout.recomputed:
        for _, cell in layers[layer].cells_and_names():
            if getattr(cell, "keeps_no_activations", False):
                cell.recompute()
    for layer in layout.selectively_recomputed:
        for _, _, primitive, axes in tagged_primitives(layers[layer]):
            if set(_WIDE_AXES) & set("".join(axes.inputs)) and primitive.name not in _KEPT_BY_SELECTION:
                primitive.recompute()


def _keep_only_the_stream(layer: nn.Cell) -> None:
    """Outside a pipeline, MindSpore recomputes each connected group of marked operators at once.

    It misses a layer's output, so all layers would form one group, and it misses calls with starred arguments.
    """
    for _, _, primitive, axes in tagged_primitives(layer):
        primitive.recompute(axes.inputs[:1] != (_STREAM,))
