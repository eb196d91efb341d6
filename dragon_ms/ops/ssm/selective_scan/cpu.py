from mindspore import Tensor

from dragon_ms.ops.backends.cpu.backend import NativeImplementation, native_operator, scan_bprop
from dragon_ms.ops.ssm.selective_scan import SelectiveScanSpec

INPUT_AXES = ("b__", "b__", "b__", "b__", "__", "_", "_", "b_", "b", "b__")


class NativeSelectiveScan(NativeImplementation):
    implements = SelectiveScanSpec

    def __init__(self, spec: SelectiveScanSpec) -> None:
        super().__init__(spec)
        name, outputs = spec.operator, ("b__", "b__")
        self.scan = native_operator(
            name, INPUT_AXES, outputs, lambda *shapes: (shapes[0], shapes[-1]), scan_bprop(name)
        )

    def construct(self, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        return self.scan(*arguments)
