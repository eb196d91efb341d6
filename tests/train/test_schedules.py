"""The schedules against MindFormers' own classes, and burn_dragon's against values worked by hand."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragon_ms import runtime
from dragon_ms.config import parse_config
from dragon_ms.errors import ConfigError

TOTAL = 20
WARM = {"learning_rate": 0.5, "warmup_steps": 4, "total_steps": TOTAL}
BY_RATIO = {"learning_rate": 0.5, "warmup_ratio": 0.26, "warmup_lr_init": 0.1, "total_steps": TOTAL}
COOL_DOWN = {"keep_steps": 3, "decay_steps": 6, "lr_end1": 0.2, "final_steps": 2, "lr_end2": 0.05}
CASES = [
    {"type": "ConstantWarmUpLR", **BY_RATIO},
    {"type": "LinearWithWarmUpLR", **WARM},
    {"type": "CosineWithWarmUpLR", **BY_RATIO, "lr_end": 0.05},
    {"type": "CosineWithWarmUpLR", **WARM, "num_cycles": 1.5, "decay_ratio": 0.8},
    {"type": "CosineWithRestartsAndWarmUpLR", **WARM, "num_cycles": 2, "lr_end": 0.05, "decay_steps": 18},
    {"type": "PolynomialWithWarmUpLR", **WARM, "power": 2, "lr_end": 0.05},
    {"type": "WarmUpStableDecayLR", **WARM, "decay_start_ratio": 0.6, "lr_end": 0.05},
    {"type": "ConstantWithCoolDownLR", **WARM, **COOL_DOWN},
    {"type": "CosineAnnealingLR", "base_lr": 0.5, "t_max": TOTAL, "eta_min": 0.05},
    {"type": "CosineAnnealingWarmRestarts", "base_lr": 0.5, "t_0": 6, "eta_min": 0.05},
    {"type": "CosineAnnealingWarmRestarts", "base_lr": 0.5, "t_0": 3, "t_mult": 2},
]


def rates(settings, steps, run_steps=TOTAL):
    schedule = parse_config({"lr_schedule": settings}).lr_schedule
    return [schedule.rate(step, run_steps) for step in steps]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["type"])
def test_rates_equal_mindformers(case):
    runtime.configure()
    import mindspore as ms
    from mindformers.core.lr import lr_schedule

    theirs = getattr(lr_schedule, case["type"])(**{key: value for key, value in case.items() if key != "type"})
    expected = [theirs.construct(ms.Tensor(step, ms.int32)).item() for step in range(TOTAL + 1)]
    assert rates(case, range(TOTAL + 1)) == pytest.approx(expected, abs=1e-6)


@given(st.sampled_from(CASES), st.integers(1, 40), st.integers(0, 50))
def test_no_rate_is_negative_or_above_the_peak(case, total, warmup):
    changes = {key: value for key, value in {"total_steps": total, "warmup_steps": warmup}.items() if key in case}
    assert all(0 <= rate <= 0.5 for rate in rates(case | changes, [*range(100), 10**9]))


def test_a_decay_holds_its_last_rate():
    stable = {"type": "WarmUpStableDecayLR", **WARM, "decay_start_steps": 10, "lr_end": 0.05}
    polynomial = {"type": "PolynomialWithWarmUpLR", **WARM, "decay_steps": 5, "power": 0.5, "lr_end": 0.05}
    assert rates(stable, [20, 21, 1000]) == rates(polynomial, [9, 10, 1000]) == [0.05] * 3
    assert rates({"type": "CosineAnnealingLR", "base_lr": 0.5, "t_max": 7, "eta_min": 0.05}, [7, 8, 14]) == [0.05] * 3


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"type": "constant"}, {1: 1, 100: 1}),
        ({"type": "bitnet"}, {1: 0.2, 5: 1, 51: 1, 52: 1 - 1 / 147, 100: 2 / 3}),
        ({"type": "cosine", "min_lr": 0.2, "warmup_steps": 20}, {1: 0.05, 20: 1, 21: 1, 61: 0.6, 101: 0.2}),
        ({"type": "cosine", "min_lr": 0.2, "num_iters": 10}, {1: 1, 6: 0.6, 11: 0.2, 12: 0.2, 22: 0.2}),
        ({"type": "linear", "final_lr": 0.5, "num_iters": 10}, {1: 1, 2: 0.95, 11: 0.5, 99: 0.5}),
        ({"type": "exponential", "gamma": 0.5}, {1: 1, 4: 0.125}),
        ({"type": "step", "step_size": 3}, {3: 1, 4: 0.1, 7: 0.01}),
        ({"type": "noam", "warmup_steps": 4, "model_size": 16}, {1: 1 / 32, 4: 1 / 8, 16: 1 / 16}),
    ],
    ids=lambda case: case.get("type", ""),
)
def test_burn_dragons_schedules_at_steps_counted_from_one(case, expected):
    case = {**case, "initial_lr": 1}
    assert rates(case, [step - 1 for step in expected], run_steps=100) == pytest.approx([*expected.values()])
    for length in (1, 2, 100):
        last, *later = rates(case, [length, length + 1, 2 * length + 1, 10**9], run_steps=length)
        assert last >= later[0] >= later[1] >= later[2] and ("num_iters" in case or later[0] == later[2])
        assert min(rates(case, range(length + 2), run_steps=length)) >= 0


def test_total_steps_defaults_to_the_length_of_the_run():
    cosine = {"type": "CosineWithWarmUpLR", "learning_rate": 1, "total_steps": -1}
    assert rates(cosine, [25], run_steps=100) == [pytest.approx((1 + math.cos(math.pi / 4)) / 2)]


def test_a_stable_schedule_needs_the_start_of_its_decay():
    with pytest.raises(ConfigError, match="decay_start_steps"):
        rates({"type": "WarmUpStableDecayLR", **WARM}, [])
