"""The weight-decay ramp, the modules' factors, and the settings that choose them."""

import pytest

from dragon_ms.config import dump_config, load_config, parse_config
from dragon_ms.errors import ConfigError
from dragon_ms.model.weights import weight_specs
from dragon_ms.train.optim.rates import rates_at
from tests.train.tiny import tiny_config

FROM_WEIGHTS = {"load_checkpoint": "parent"}
GDPO = {"enabled": True, "prompts": "p.txt", "hard_reward": "a:b", "easy_reward": "a:c", "group_size": 2}


@pytest.mark.parametrize(
    ("optimizer", "last"),
    [
        ({"weight_decay_final": 0}, 0),
        ({"type": "BitNetAdamW"}, 0),
        ({"type": "Muon", "weight_decay_final": 0.3}, 0.3),
        ({}, 0.1),
    ],
)
def test_weight_decay_moves_along_the_second_half(optimizer, last):
    runner = {"gradient_accumulation_steps": 4}
    config = parse_config({"optimizer": {"weight_decay": 0.1, **optimizer}, "runner_config": runner})
    decays = [rates_at(config, step - 1, 10).weight_decay for step in (1, 5, 6, 8, 10, 50)]
    assert decays == pytest.approx([0.1, 0.1, 0.1, (0.1 + last) / 2, last, last])


def test_bitnets_defaults_and_schedule():
    config = parse_config({"optimizer": {"name": "bitnet_published", "schedule_mode": "hybrid", "learning_rate": 0.3}})
    assert (config.optimizer.type, config.optimizer.betas, config.optimizer.eps) == ("BitNetAdamW", (0.9, 0.95), 1e-8)
    assert [rates_at(config, step, 10_000).lr for step in (0, 374, 9999)] == pytest.approx([0.3 / 375, 0.3, 0.2])


def test_noam_takes_the_models_width():
    config = tiny_config({"lr_schedule": {"type": "noam", "learning_rate": 1, "warmup_steps": 4}})
    assert rates_at(config, 3, 10).lr == 1 / 8


def test_module_factors_follow_their_schedule_and_multiply_with_the_backbones():
    moving = {"final_scale": 4, "start_fraction": 0.25, "end_fraction": 0.75}
    training = {
        "module_lr_scales": [{"target": "shared_lowrank_encoder", "scale": 2, "schedule": moving}],
        "init_transfer": {"backbone_grad_scale": 0.1, "backbone_grad_scale_steps": 2, "preserve_fresh_norm": True},
    }
    config = parse_config({**FROM_WEIGHTS, "training": training})

    factors = [rates_at(config, step, 11).factor("shared_lowrank_encoder") for step in (1, 2, 3, 4, 8, 10)]
    assert factors == pytest.approx([0.2, 2, 2, 2.4, 4, 4])  # 2.5 and 7.5 round up, to steps 3 and 8
    others = {"embed": 1, "lm_head": 1, "norm.gamma": 1, "decoder": 0.1, "mamba.a_log": 0.1}
    specs = config.model_settings.replace(sequence_kernel="mamba1_selective_scan").weights(vocabulary=8)
    assert {name: rates_at(config, 0, 11).factor(specs[name].group) for name in others} == others


@pytest.mark.parametrize(
    ("model", "module"),
    [
        ({"sequence_kernel": "rwkv8_state_space"}, "shared_lowrank_decay"),
        ({"sequence_kernel": "mamba2_state_space_duality", "mamba": {"headdim": 16}}, "mamba"),
        ({"residual_connector": "mhc", "mhc": {"enabled": True, "num_streams": 2}}, "residual_modules"),
        ({"residual_connector": "attention_residual", "attention_residual": {"enabled": True}}, "residual_modules"),
    ],
)
def test_a_variants_weights_are_one_module(model, module):
    plain, varied = (weight_specs(tiny_config(vocab_size=8, **keys).model_settings) for keys in ({}, model))
    assert {varied[name].group for name in varied.keys() - plain.keys()} == {module}


@pytest.mark.parametrize(
    ("rows", "stated", "target", "steps"), [(64, 3, None, 3), (64, 1, 64, 1), (21, 1, 64, 4), (16, 5, 128, 8)]
)
def test_a_target_batch_sets_the_accumulation(rows, stated, target, steps):
    runner = {"batch_size": rows, "gradient_accumulation_steps": stated}
    config = parse_config({"runner_config": runner, "training": {"target_effective_batch_size": target}})
    assert (config.micro_batches, config.global_batch_size) == (steps, rows * steps)


def test_resolved_settings_parse_back(tmp_path):
    training = {
        "gdpo": {**GDPO, "hard_gate": "off"},
        "init_checkpoint_path": "parent",
        "init_transfer": {"fresh_top_layers": 1},
    }
    config = parse_config(
        {"optimizer": {"type": "Muon", "momentum": 0.9}, "training": training, "runner_config": {"batch_size": 2}}
    )
    (tmp_path / "config.yaml").write_text(dump_config(config))

    assert load_config(tmp_path / "config.yaml").to_mapping() == config.to_mapping()
    assert (config.optimizer.muon.momentum, config.training.gdpo.hard_gate.type) == (0.9, "off")


def transfer(**keys):
    return {**FROM_WEIGHTS, "training": {"init_transfer": keys}}


def split(ways, **training):
    return {"use_parallel": True, "parallel_config": {ways: 2}, "training": training}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer": {"grad_clip_value": 1}, "runner_wrapper": {"use_clip_grad": True}}, "one way only"),
        ({"optimizer": {"muon": {"enabled": True}}}, "type is AdamW"),
        ({"optimizer": {"momentum": 0.9}}, "Muon's keys are set"),
        ({"optimizer": {"type": "Muon", "muon": {"target_modules": []}}}, "target_modules"),
        ({"lr_schedule": {"type": "cosine", "learning_rate": 1, "min_lr": 2}}, "min_lr"),
        ({"training": {"module_lr_scales": 2 * [{"target": "mamba", "scale": 1}]}}, "a second time"),
        ({"training": {"module_lr_scales": [{"target": "mamba", "scale": 0}]}}, "scale"),
        ({"training": {"init_transfer": {"match_fresh_rms": True}}}, "set load_checkpoint"),
        ({"training": {"launch_mode": "fresh", "init_checkpoint_path": "a"}}, "needs launch_mode"),
        ({"training": {"launch_mode": "init_from_checkpoint", "resume_run_dir": "a"}}, "resume_exact_run"),
        ({"training": {"resume_run_dir": "a", "init_checkpoint_path": "b"}}, "init_checkpoint_path"),
        ({**FROM_WEIGHTS, "training": {"init_checkpoint_path": "a"}}, "keep one"),
        (
            {**FROM_WEIGHTS, "training": {"resume_run_dir": "a", "init_transfer": {"match_fresh_rms": True}}},
            "remove it",
        ),
        (transfer(interface_output_head_blend_alpha=0), "needs interface_checkpoint_path"),
        (transfer(backbone_grad_scale=0), "both or neither"),
        (transfer(backbone_blend_alpha=1.5), "backbone_blend_alpha"),
        ({"training": {"startup_autotune": {"enabled": True}}}, "target_device_memory_mb"),
        (split("model_parallel", startup_autotune={"enabled": True, "target_device_memory_mb": 9}), "dragon plan"),
        ({"training": {"continual_backprop": {"enabled": True}}, "optimizer": {"type": "Muon"}}, "with Muon"),
        (split("data_parallel", continual_backprop={"enabled": True}), "one process"),
        ({"training": {"gdpo": GDPO}}, "does not divide"),
        ({"training": {"gdpo": {**GDPO, "group_size": 1}}}, "nothing is learned"),
        ({"training": {"gdpo": {**GDPO, "easy_reward": "length"}}}, "module:function"),
        ({"training": {"gdpo": {**GDPO, "hard_gate": "fixed"}}}, "threshold"),
        ({"training": {"gdpo": {**GDPO, "advantage_ema_decay": 0.9}}}, "not supported"),
        (split("model_parallel", gdpo=GDPO), "whole model"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        parse_config(settings)
