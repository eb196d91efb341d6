"""The one place that chooses which form of an operator runs."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from dragon_ms.errors import ConfigError
from dragon_ms.ops.core.spec import OperatorSpec

if TYPE_CHECKING:
    from dragon_ms.ops.backends.ascend.autotune import Autotuner, Untried
    from dragon_ms.ops.core.implementation import Implementation

FAST_FORM = {"CPU": "native", "Ascend": "triton"}
READERS_OF_X = ("linear_attention", "normalized_attention", "gate_decode")


def form_class(spec: OperatorSpec, form: str) -> "type[Implementation] | None":
    """The class `NativeGateDecode` in `native.py` beside the spec, and so on; None where no such form exists."""
    module = f"{type(spec).__module__}.{form}"
    if importlib.util.find_spec(module) is None:
        return None
    return getattr(importlib.import_module(module), form.title() + spec.operator.title().replace("_", ""))


class Backend:
    """Builds operators in the fastest form that accepts them, and remembers each choice and its reason."""

    def __init__(self, fused_kernels: bool | str = "auto", autotuner: "Autotuner | Untried | None" = None) -> None:
        import mindspore as ms

        self.fused_kernels, self.autotuner = fused_kernels, autotuner
        self.device = ms.get_context("device_target")
        self.fast_form = FAST_FORM.get(self.device)
        if autotuner is None and self.device == "Ascend":  # no kernel runs on a device before it has been tried
            from dragon_ms.ops.backends.ascend.autotune import Autotuner
            from dragon_ms.ops.backends.ascend.toolchain import own_device

            self.autotuner = Autotuner(own_device())
        self.specs: dict[OperatorSpec, str] = {}  # each spec's form
        self.chosen: dict[str, str] = {}  # each operator's; "mixed" where layers of different sizes differ
        self.declined: dict[str, str] = {}
        self._x_is_narrow = False  # whether the latest encode gives x in a type other than float32

    def build(self, spec: OperatorSpec) -> Any:
        form = "plain"
        if self.fused_kernels is not False:
            reason = self._objection(spec)
            if reason is None:
                form = str(self.fast_form)
            elif self.fused_kernels is True and not spec.optional:
                raise ConfigError(
                    f"fused_kernels is true, but {spec.operator} has no fused form here: {reason}. "
                    "Set fused_kernels to auto to run the plain operators instead."
                )
            else:
                self.declined[spec.operator] = reason
        self.specs[spec] = form
        self.chosen[spec.operator] = form if self.chosen.get(spec.operator, form) == form else "mixed"
        cell = form_class(spec, form)
        assert cell is not None
        if spec.operator == "encode":
            self._x_is_narrow = form == "triton" and spec.compute_dtype != "float32"
        if self._x_is_narrow and spec.operator in READERS_OF_X and not cell.takes_narrow_x:
            from dragon_ms.ops.backends.ascend.widened import Widened

            return Widened(cell(spec))
        return cell(spec)

    def _objection(self, spec: OperatorSpec) -> str | None:
        cell = form_class(spec, self.fast_form) if self.fast_form else None
        if cell is None:
            return f"none exists for {self.device}"
        if self.autotuner is None:
            return cell.declines(spec)
        return self.autotuner.objection(spec, cell.declines(spec), must_be_faster=self.fused_kernels is not True)


def new_backend(fused_kernels: bool | str = "auto", autotuner: "Autotuner | Untried | None" = None) -> Backend:
    return Backend(fused_kernels, autotuner)
