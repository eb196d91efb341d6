"""The checker of the compiler's output, on modules written out by hand. It needs no toolchain."""

import numpy as np
import pytest

from dragon_ms.verify.ascend import hivm

GLOBAL, LOCAL = (f"memref<8xf32, #hivm.address_space<{space}>>" for space in ("gm", "ub"))
SLICE = "static_offsets = array<i64: 0>, static_sizes = array<i64: 8>, static_strides = array<i64: 1>"
LOAD, STORE = '"hivm.hir.load"(%x, %a) : () -> ()', '"hivm.hir.store"(%a, %y) : () -> ()'
DOUBLE = '"hivm.hir.vadd"(%a, %a, %a) <{operandSegmentSizes = array<i32: 2, 1, 0>}> : () -> ()'
SET, WAIT = (f'"hivm.hir.sync_block_{name}"() <{{static_flag_id = 3 : i64}}> : () -> ()' for name in ("set", "wait"))


def function(name, *lines, address=64):
    """It sees `%x` and `%y` in global memory, and `%a` at `address` in UB."""
    return "\n".join(
        [
            f'"func.func"() <{{sym_name = "{name}"}}> ({{',
            "^bb0(%base, %lock, %workspace, %first, %second, %programs, %one, %other):",
            f'%address = "arith.constant"() <{{value = {address} : i64}}> : () -> i64',
            f'%a = "hivm.hir.pointer_cast"(%address) : (i64) -> {LOCAL}',
            f'%x = "memref.reinterpret_cast"(%first) <{{{SLICE}}}> : () -> {GLOBAL}',
            f'%y = "memref.reinterpret_cast"(%second) <{{{SLICE}}}> : () -> {GLOBAL}',
            *lines,
            '"func.return"() : () -> ()',
            "}) {hacc.entry} : () -> ()",
        ]
    )


def module(*functions):
    return hivm.parse("\n".join(['"builtin.module"() ({', *functions, "}) : () -> ()"]))


def output(*functions, size=8, cube_first=True):
    y = np.zeros(size, np.float32)
    hivm.run(module(*functions), 1, [np.arange(8, dtype=np.float32), y], cube_first)
    return y


def test_it_computes_and_counts():
    doubling, arrays = function("k", LOAD, DOUBLE, STORE), np.ones((2, 8), np.float32)

    np.testing.assert_array_equal(output(doubling), 2 * np.arange(8))
    assert hivm.on_chip_bytes(module(doubling)) == {"ub": 96, "cbuf": 0, "cc": 0}
    assert hivm.run(module(doubling), 3, arrays, only_count=[0, 2]) == hivm.Traffic(tensors=128)
    assert (arrays == 1).all()


def test_memory_that_was_never_written_reads_as_nan():
    assert np.isnan(output(function("k", DOUBLE, STORE))).all()


@pytest.mark.parametrize(
    ("address", "size", "message"),
    [(64, 7, "leaves its gm memory"), (192 * 1024 - 16, 8, "leaves its ub memory"), (4, 8, "32-byte border")],
)
def test_a_bad_address_is_a_fault(address, size, message):
    with pytest.raises(hivm.Fault, match=message):
        output(function("k", LOAD, DOUBLE, STORE, address=address), size=size)


@pytest.mark.parametrize(
    "line", ['"hivm.hir.vtanh"(%a, %a) : () -> ()', '"hivm.hir.store"(%a, %y) <{atomic_kind = 1}> : () -> ()']
)
def test_what_it_does_not_model_is_an_error(line):
    with pytest.raises(NotImplementedError, match=r"hivm\.hir"):
        output(function("k", LOAD, line))


def test_a_missing_flag_shows_in_one_order_of_the_cores():
    def outputs(signal, wait):
        """The cube overwrites x with its NaN, which the vector cores should pass on."""
        cores = function("k_aic", STORE.replace("%y", "%x"), signal), function("k_aiv", wait, LOAD, STORE)
        return [np.isnan(output(*cores, cube_first=first)).all() for first in (True, False)]

    assert outputs(SET, WAIT) == [True, True]
    assert outputs("", "") == [True, False]


@pytest.mark.parametrize(("cube", "vector", "message"), [("", WAIT, "deadlock"), (SET, "", "left set")])
def test_an_unmatched_flag_is_a_fault(cube, vector, message):
    with pytest.raises(hivm.Fault, match=message):
        output(function("k_aic", cube), function("k_aiv", vector))


@pytest.mark.parametrize("text", ["", "error: no such file", '"builtin.module"() ({\n' + function("k")])
def test_text_that_is_no_whole_module_is_refused(text):
    with pytest.raises(ValueError, match="no whole MLIR module"):
        hivm.parse(text)
