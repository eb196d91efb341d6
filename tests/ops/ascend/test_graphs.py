"""The kernels in MindSpore graphs, where on CPU the binding drives the interpreter."""

import numpy as np
import pytest

from dragon_ms.ops.ascend.toolchain import interpreter_missing

pytest.importorskip("triton.backends.ascend", reason=interpreter_missing())

import dragon_ms
from dragon_ms import runtime
from dragon_ms.config.run import ContextSettings
from dragon_ms.ops.ascend import runner, trial
from dragon_ms.ops.ascend.calls import Call
from dragon_ms.ops.ascend.cases import worst_error
from dragon_ms.ops.ascend.runner import Placeholder
from dragon_ms.ops.backends import FAST_FORM_VARIABLE, refereed_by
from dragon_ms.ops.decayed_attention import DecayedAttentionSpec
from dragon_ms.ops.encode import EncodeSpec
from dragon_ms.ops.gate_decode import GateDecodeSpec
from dragon_ms.ops.linear_attention import LinearAttentionSpec
from dragon_ms.ops.selective_scan import SelectiveScanSpec
from tests.train.tiny import MODEL, batch_of, make_step, snapshot, tiny_config

VOCABULARY = 32
SIZES = {"heads": 2, "width": 21, "neurons": 70}
CORE = {"heads": 2, "key_width": 5, "value_width": 7}


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv(FAST_FORM_VARIABLE, "triton")
    runtime.configure()


def training(fused, steps, overrides=(), length=20, **model):
    """The forms that ran, each step's loss and gradient norm, and the last weights."""
    step = make_step(tiny_config(overrides, vocab_size=VOCABULARY, seq_length=length, fused_kernels=fused, **model))
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2, length + 1))
    results = [step(batch_of(tokens), number, 3e-3) for number in range(1, steps + 1)]
    return step.model.backends(), np.array([(each.loss, each.grad_norm) for each in results]), snapshot(step)


def kernels_in(forms):
    return {operator for operator, form in forms.items() if form == "triton"}


def test_ten_training_steps_match_the_plain_operators():
    (forms, figures, weights), (_, expected, expected_weights) = training(True, 10), training(False, 10)

    assert kernels_in(forms) == {"encode", "linear_attention", "gate_decode"}
    assert expected[-1, 0] < 0.9 * expected[0, 0]
    np.testing.assert_allclose(figures, expected, rtol=1e-4)
    for name in ("encoder", "encoder_v", "decoder"):
        np.testing.assert_allclose(weights[name], expected_weights[name], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "operator"),
    [
        ("rwkv8_state_space", "normalized_attention"),
        ("mamba1_selective_scan", "selective_scan"),
        ("mamba2_state_space_duality", "state_space_dual"),
        ("mamba3_state_space_duality", "state_space_dual"),
    ],
)
def test_so_do_those_of_the_other_memories(memory, operator):
    model = {"sequence_kernel": memory, "mamba": {"headdim": 16}, "length": 8}
    (forms, figures, _), (_, expected, _) = training(True, 10, **model), training(False, 10, **model)

    assert kernels_in(forms) == {"encode", operator, "gate_decode"}
    np.testing.assert_allclose(figures, expected, rtol=1e-3)


@pytest.mark.slow
def test_so_do_two_recomputed_bfloat16_layers_with_a_carried_state():
    job = {"training": {"tbptt_chunk_size": 10}, "recompute_config": {"recompute": True}}
    figures, expected = (training(fused, 3, job, n_layer=2, compute_dtype="bfloat16")[1] for fused in (True, False))

    np.testing.assert_allclose(figures, expected, rtol=2e-2)


class Prefers:
    """A referee that admits some operators only."""

    def __init__(self, *operators):
        self.operators = operators

    def objection(self, spec, declined, must_be_faster):
        return None if spec.operator in self.operators else "slower"


@pytest.mark.slow
def test_kernels_and_plain_forms_mix_although_their_x_differs_in_type():
    expected = training(False, 2, compute_dtype="float16")[1]
    for admitted in ({"encode"}, {"linear_attention", "gate_decode"}):
        with refereed_by(Prefers(*admitted)):
            forms, figures, _ = training("auto", 2, compute_dtype="float16")

        assert kernels_in(forms) == admitted
        np.testing.assert_allclose(figures, expected, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "make_spec",
    [
        lambda **typed: GateDecodeSpec(**SIZES, dropout=0.25, threshold=0.1, **typed),
        lambda **typed: LinearAttentionSpec(**SIZES, rotation="rope", log_decay=(0.0, -0.01), **typed),
        lambda **typed: DecayedAttentionSpec(**CORE, by_key=True, **typed),
        lambda **typed: DecayedAttentionSpec(**CORE, by_key=False, **typed),
        lambda **typed: SelectiveScanSpec(channels=21, state_size=5, **typed),
    ],
    ids=["gate", "attention", "by key", "by token", "scan"],
)
def test_sound_kernels_pass_the_trial_that_a_device_gives_them(make_spec, dtype):
    outcome = trial.here(Call(make_spec(compute_dtype=dtype), 2, 20))

    assert outcome.failure is None
    assert 0 < outcome.error <= trial.TOLERANCES[dtype]


@pytest.mark.slow
def test_a_trial_runs_in_a_process_of_its_own():
    outcome = trial.in_child(Call(EncodeSpec(**SIZES, compute_dtype="float16"), 1, 20), ContextSettings())

    assert (outcome.failure, outcome.device) == (None, "CPU")
    assert outcome.error < 1e-2 and outcome.triton_ms > 0 and outcome.plain_ms > 0


def test_a_trial_catches_a_kernel_that_is_wrong_only_away_from_the_jobs_own_shape(monkeypatch):
    from dragon_ms.ops.encode import triton_kernels

    def backward(run, spec, u, encoder, x, d_read, d_gated, sound=triton_kernels.backward):
        return sound(run, spec, u, encoder, x, d_read, d_gated if u.shape[0] == 1 else d_read)

    monkeypatch.setattr(triton_kernels, "backward", backward)
    outcome = trial.here(Call(EncodeSpec(**SIZES), 1, 8))

    assert "off the plain form's" in outcome.failure and "3 x 9 tokens" in outcome.failure


def test_the_device_binding_builds_a_graph_with_gradients(monkeypatch):
    """MindSpore has the kernel of its launching operator on Ascend alone, so here the graph stops just short of it."""
    from dragon_ms.ops.ascend import binding
    from dragon_ms.ops.ascend.graph_check import CaseGraph
    from dragon_ms.ops.linear_attention.triton import TritonLinearAttention

    monkeypatch.setattr(binding, "for_device", lambda: True)
    monkeypatch.setenv("TRITON_BACKEND", "mindspore")
    spec = LinearAttentionSpec(**SIZES, rotation="rope", log_decay=(0.0, 0.0), compute_dtype="float16")
    graph = CaseGraph(TritonLinearAttention(spec), Call(spec, 2, 8).case())

    with pytest.raises((RuntimeError, TypeError), match=r"(?si)PyCallback_dragon_linear_attention_forward.*kernel"):
        graph.run()


def test_the_device_runner_launches_each_kernel_on_mindspore_tensors(monkeypatch):
    import mindspore as ms
    from triton.runtime.jit import JITFunction

    from dragon_ms.ops.ascend.device import Device
    from dragon_ms.ops.ascend.runner import Tracer, Variant
    from dragon_ms.ops.encode import triton_kernels

    seen = []

    def launcher(kernel, grid):
        return lambda *args, **constants: seen.append((grid, tuple(JITFunction._type_of(a.dtype) for a in args[:3])))

    monkeypatch.setenv("TRITON_BACKEND", "mindspore")
    monkeypatch.setattr(JITFunction, "__getitem__", launcher)
    monkeypatch.setattr(ms.runtime, "current_stream", lambda: ms.runtime)
    spec, shapes, tracer = EncodeSpec(**SIZES), ((3, 8, 21), (2, 21, 70)), Tracer()
    triton_kernels.forward(tracer, spec, *(Placeholder(shape, "float16") for shape in shapes))

    (x,) = triton_kernels.forward(Device(), spec, *(ms.Tensor(np.zeros(shape, np.float16)) for shape in shapes))

    assert (x.shape, x.dtype) == ((2, 3, 8, 70), ms.float16)
    assert seen == [((launch.programs,), Variant.of(launch).types[:3]) for launch in tracer.launches]


@pytest.mark.parametrize(
    "memory",
    [
        "linear_attention",
        pytest.param("rwkv8_state_space", marks=pytest.mark.slow),
        pytest.param("mamba1_selective_scan", marks=pytest.mark.slow),
    ],
)
def test_a_call_too_large_for_a_launch_runs_the_plain_form(memory, monkeypatch, caplog):
    settings = {**MODEL, "vocab_size": VOCABULARY, "sequence_kernel": memory}
    fused, plain = (dragon_ms.build_model(settings | {"fused_kernels": choice}) for choice in (True, False))
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(3, 9))
    monkeypatch.setattr(runner, "MAX_PROGRAMS", 0)

    (logits, state), (expected, expected_state) = fused(tokens), plain(tokens)

    assert len(kernels_in(fused.backends())) == caplog.text.count("runs its plain form on 3 x 9 tokens") == 3
    np.testing.assert_allclose(logits.asnumpy(), expected.asnumpy(), atol=1e-6)
    np.testing.assert_allclose(state.layers[0][0].asnumpy(), expected_state.layers[0][0].asnumpy(), atol=1e-6)


def test_attention_in_a_float16_job_holds_sums_beyond_that_types_range():
    from dragon_ms.ops.ascend.graph_check import CaseGraph
    from dragon_ms.ops.linear_attention.triton import TritonLinearAttention

    spec = LinearAttentionSpec(**SIZES, rotation="none", log_decay=(0.0, 0.0), compute_dtype="float16")
    case = Call(spec, 1, 8, carried=False).case()
    case.inputs["x"][...] *= 1024

    assert np.abs(case.expected["a"]).max() > np.finfo(np.float16).max
    assert worst_error(CaseGraph(TritonLinearAttention(spec), case).results(), {"a": case.expected["a"]})[0] < 1e-5
