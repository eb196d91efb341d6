"""What the keys mean: defaults, rules, refusals, the notice, and the resolved file."""

import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from dragon_ms.config import Config, dump_config, load_config, parse_config, parse_model_settings
from dragon_ms.config.loader.errors import all_sections
from dragon_ms.config.loader.section import flatten
from dragon_ms.config.loader.yaml_file import read_yaml
from dragon_ms.errors import ConfigError

MODEL = "model.model_config"
FLAT = {"type": "constant", "learning_rate": 1}
HUB = {"type": "TextDataLoader", "source": "hugging_face", "repo_id": "someone/corpus", "token": "hf_secret"}


def test_every_key_has_a_description_and_one_fate():
    for section in all_sections(Config):
        assert [name for name, field in section.model_fields.items() if not field.description] == [], section
        keys = [*section.field_of_key(), *section.ignored, *section.refused]
        assert len(keys) == len(set(keys)), section


def test_settings_are_frozen():
    with pytest.raises(ValidationError):
        parse_config({}).runner_config.batch_size = 2


def test_reading_settings_and_checkpoints_imports_no_framework():
    code = "import sys, dragon_ms.config, dragon_ms.checkpoint; sys.exit('mindspore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("given", "kinds"),
    [
        ({}, ("simple_normal", "depth_scaled", "heavy_tailed_log_normal")),
        ({"initialization": {}}, ("near_critical", "family_default", "iid")),
        ({"init": {"kind": "he_glorot"}}, ("he_glorot", "family_default", "iid")),
    ],
)
def test_initialization_has_two_sets_of_defaults(given, kinds):
    settings = parse_model_settings(given)
    for chosen in (settings, settings.replace(vocab_size=9), parse_model_settings(settings.to_mapping())):
        table = chosen.initialization
        assert (table.kind, table.residual_scaling.kind, table.neuron_gains.kind) == kinds


def test_aliases_and_derived_defaults():
    settings = parse_model_settings(
        {
            **{"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3, "compute_dtype": "bf16"},
            "normalization": {"kind": "dyt", "eps": 0},
            "sequence_kernel": {"family": "rwkv8_state_space"},
        }
    )
    assert (settings.n_layer, settings.latent_total, settings.latent_per_head) == (3, 256, 128)
    assert (settings.normalization.kind, settings.normalization.alpha_init) == ("dynamic_tanh", 0.5)
    assert (settings.normalization.eps, settings.compute_dtype) == (1e-8, "bfloat16")
    assert settings.sequence_kernel == parse_model_settings({"sequence_kernel": "rwkv8_state_space"}).sequence_kernel
    assert settings.replace(n_embd=32).latent_total == 128


def test_differences_name_what_changes_results_and_nothing_else():
    settings = parse_model_settings({"mlp_internal_dim_multiplier": 4})
    same = {"latent_total": 1024, "fused_kernels": False, "pp_interleave_num": 2, "mamba": {"d_state": 8}}
    assert settings.differences(parse_model_settings(same)) == {}
    other = settings.replace(n_layer=2, normalization={"affine": False})
    assert settings.differences(other) == {"n_layer": (6, 2), "normalization.affine": (True, False)}


@pytest.mark.parametrize(("stages", "rows"), [(1, 2 * 3 * 5), (2, 2 * 3 * 7)])
def test_the_global_batch_counts_accumulation_or_micro_batches(stages, rows):
    mesh = {"data_parallel": 3, "model_parallel": 2, "pipeline_stage": stages, "micro_batch_num": 7}
    runner = {"batch_size": 2, "gradient_accumulation_steps": 5}
    assert parse_config({"runner_config": runner, "parallel_config": mesh}).global_batch_size == rows


@pytest.mark.parametrize(
    ("given", "mode"),
    [
        ({"load_checkpoint": ""}, "fresh"),
        ({"load_checkpoint": "base"}, "init_from_checkpoint"),
        ({"load_checkpoint": "base", "resume_training": True}, "resume_latest_checkpoint_if_present"),
        ({"training": {"launch_mode": "resume_exact_run"}}, "resume_exact_run"),
    ],
)
def test_the_launch_mode_follows_from_mindformers_keys(given, mode):
    assert parse_config(given).launch_mode == mode


def test_float16_scales_its_loss_unless_told_otherwise():
    half = {f"{MODEL}.compute_dtype": "float16"}
    assert parse_config({}, half).loss_scale.dynamic
    for config, scale in [(parse_config({}), 1), (parse_config({}, half | {"runner_wrapper.scale_sense": 8}), 8)]:
        assert (config.loss_scale.dynamic, config.loss_scale.loss_scale_value) == (False, scale)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lr_schedule": {"type": "ConstantWarmUpLR", "learning_rate": 1, "warmup_step": 5}}, "mean warmup_steps"),
        ({"lr_schedule": {"type": "CosineWithWarmupLR"}}, "lr_schedule.type is .* did you mean CosineWithWarmUpLR"),
        ({"lr_schedule": {"type": "ConstantWarmUpLR"}}, "lr_schedule.learning_rate is missing"),
        ({"lr_schedule": {"learning_rate": 1}}, "lr_schedule.type is missing"),
        ({"max_steps": 5}, r"max_steps is not a known key.* belongs at runner_config\.max_steps"),
        ({"model.n_layer": 5}, r"belongs at model\.model_config\.n_layer"),
        ({"runner_config": 5}, "runner_config must be a table of keys, but is 5"),
        ({"runner_config.batch_size": 0}, "batch_size must be greater than 0, but is 0"),
        ({"runner_config.batch_size": 1.5}, "batch_size must be a whole number"),
        ({"runner_config.batch_size": True}, "batch_size is not a switch"),
        ({"runner_config.batch_size": None}, "batch_size must be a whole number, but is empty"),
        ({"optimizer.eps": float("nan")}, "eps must be a finite number"),
        ({"optimizer.betas": [0.9, 1]}, r"optimizer\.betas\.1 must be less than 1"),
        ({"callbacks": [{"type": "MFLossMonitor"}] * 2}, "callbacks.1 is a second MFLossMonitor"),
        ({"context.device_target": "Ascnd"}, "did you mean Ascend"),
        ({"context.max_device_memory": "lots"}, "written like 58GB"),
        ({"run_mode": "finetune"}, "set load_checkpoint"),
        ({"training.launch_mode": "fresh", "resume_training": True}, "resume_training is set"),
        ({f"{MODEL}.checkpoint_name_or_path": "run"}, r"checkpoint_name_or_path .*\(set load_checkpoint\)"),
        ({"context.ascend_config.precision_mode": "force_fp16"}, "precision_mode .*not supported"),
        ({"context.ascend_config.matmul_allow_hf32": True}, "matmul_allow_hf32 .*not supported"),
        ({"training.context_strategy": {"type": "sliding"}}, "context_strategy .*not supported"),
        ({"eval_epoch_interval": 5}, "set eval_step_interval"),
        ({"no_load_optim": True, "resume_training": True}, "no_load_optim .*not supported"),
        ({MODEL: {"block_size": 16, "seq_length": 64}}, "keep one of them"),
        ({MODEL: {"type": "LlamaConfig"}}, "names another model than BDH"),
        ({MODEL: {"n_embd": 8, "n_head": 6, "latent_total": 25}}, "the next is 48"),
        ({MODEL: {"quant": {"enabled": True}}}, r"did you mean enable\?$"),
        ({"learning_rate": 1, "lr_schedule": FLAT}, r"known key here\. It belongs at lr_schedule\.learning_rate"),
        ({"training.tbptt_chunk_size": 999}, "longer than a sample"),
        ({MODEL: {"n_embd": 8, "hidden_size": 16}}, "hidden_size is 16, but n_embd is also set to 8"),
        ({MODEL: {"latent_total": 1000}}, "not a multiple of n_embd .* the next is 1024"),
        ({MODEL: {"latent_total": 512, "mlp_internal_dim_multiplier": 4}}, "keep one of the two"),
        ({MODEL: {"n_head": 3}}, "n_head is 3, which does not divide"),
        ({MODEL: {"n_embd": 6, "n_head": 2, "latent_total": 6, "rotary_embedding": "rope"}}, "rope rotates pairs"),
        ({MODEL: {"alibi_slopes": [0.1]}}, "has 1 values, but n_head is 4"),
        ({MODEL: {"fused_kernels": "maybe"}}, "fused_kernels is 'maybe', but must be one of 'auto', true, false"),
        (
            {MODEL: {"sequence_kernel": {"family": "rwkv8_state_space", "executor": "dense_score_short_context"}}},
            "only for",
        ),
        (
            {MODEL: {"n_embd": 48}, "training.sequence_kernel_override": "mamba2_state_space_duality"},
            "sequence_kernel_override does not fit the model: mamba.headdim",
        ),
    ],
)
def test_a_wrong_setting_is_named_with_its_mend(overrides, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({}, overrides)


@pytest.mark.parametrize(
    ("key", "asks", "harmless"),
    [
        (f"{MODEL}.params_dtype", "bfloat16", "float32"),
        ("swap_config.swap", True, False),
        ("parallel_config.expert_parallel", 2, 1),
        ("layer_scale", True, False),
    ],
)
def test_a_feature_that_is_not_built_is_refused_only_when_asked_for(key, asks, harmless):
    with pytest.raises(ConfigError, match=f"{key.removesuffix('.swap')} .*not supported"):
        parse_config({}, {key: asks})
    assert parse_config({}, {key: harmless}) == parse_config({})


def test_wrong_keys_of_several_sections_are_reported_together_with_their_lines(tmp_path):
    (path := tmp_path / "job.yaml").write_text("seed: -1\nmodel:\n  model_config:\n    n_layers: 2\n    dropuot: 0\n")
    with pytest.raises(ConfigError) as error:
        load_config(path)
    assert str(error.value).splitlines() == [
        f"{path}:1: seed must be greater than or equal to 0, but is -1",
        f"{path}:4: model.model_config.n_layers is not a known key; did you mean n_layer?",
        f"{path}:5: model.model_config.dropuot is not a known key; did you mean dropout?",
    ]


def test_one_run_names_every_fault_and_none_that_only_follows_from_another(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "pretrained_model_dir: old\n"
        "run_mode: finetune\n"
        "optimizer: {weight_dekay: 0.1, eps: 0}\n"
        "lr_schedule: {type: constant, learning_rat: 1}\n"
        "parallel_config: {expert_parallel: 2}\n"
        "model:\n  model_config:\n"
        "    hidden_size: wide\n    latent_total: 320\n    init: {knd: he_glorot}\n"
        "callbacks: [{type: Nothing, of: 1}]\n"
    )
    with pytest.raises(ConfigError) as error:
        load_config(path)
    assert [line.removeprefix(f"{path}:").split()[:2] for line in str(error.value).splitlines()] == [
        ["1:", "pretrained_model_dir"],
        ["2:", "run_mode"],
        ["3:", "optimizer.weight_dekay"],
        ["3:", "optimizer.eps"],
        ["4:", "lr_schedule.learning_rat"],
        ["5:", "parallel_config.expert_parallel"],
        ["8:", f"{MODEL}.hidden_size"],
        ["10:", f"{MODEL}.init.knd"],
        ["11:", "callbacks.0.type"],
    ]


def test_a_file_of_many_faults_says_how_many_it_does_not_show():
    with pytest.raises(ConfigError, match=r"key49 is not a known key\nThere are 10 more\.$"):
        parse_config({f"key{index}": 1 for index in range(60)})


def test_a_dotted_key_in_a_file_is_told_to_nest():
    with pytest.raises(ConfigError, match=r"nests it: optimizer: \{eps: \.\.\.\}"):
        parse_config({"optimizer.eps": 1})


def test_what_mindformers_files_hold_for_off_is_accepted():
    stays = {"type": "DynamicLossScaleUpdateCell", "loss_scale_value": 1024, "scale_factor": 1}
    config = parse_config(
        {
            **{"do_eval": False, "eval_step_interval": -1, "eval_epoch_interval": 50, "data_skip_steps": "None"},
            **{"remote_save_url": "Please input obs url on AICC platform.", "no_load_optim": True},
            "context": {"ascend_config": {"precision_mode": "must_keep_origin_dtype"}, "max_device_memory": "30 gb"},
            "model": {"model_config": {"checkpoint_name_or_path": "", "extend_method": "None"}},
            "runner_wrapper": {"scale_sense": stays},
            "callbacks": [{"type": "ObsMonitor"}],
        }
    )
    assert not any(map(config.validates_after, range(1, 200)))
    assert (config.loss_scale.dynamic, config.loss_scale.loss_scale_value) == (False, 1024)
    assert config.context.max_device_bytes == 30 << 30


def test_block_size_is_the_length_of_a_sample_and_a_stream_has_several():
    config = parse_config({}, {f"{MODEL}.block_size": 64, "training.tbptt_persist_across_steps": True})
    assert (config.model_settings.seq_length, config.stream_length) == (64, 1024)
    assert config.replace(training={"min_logical_block_size": 65}).stream_length == 128


ON_RANKS = {"use_parallel": True, "parallel_config": {"data_parallel": 2, "model_parallel": 2, "pipeline_stage": 2}}
ONE_SHARD, ONE_STAGE = {"parallel_config.model_parallel": 1}, {"parallel_config.pipeline_stage": 1}
ALONE, SCHEDULE = {"use_parallel": False}, "parallel.pipeline_config"
ASCEND, CPU = ({"context.device_target": name} for name in ("Ascend", "CPU"))
COSINE = {"lr_schedule": {"type": "CosineWithWarmUpLR", "learning_rate": 1}}


@pytest.mark.parametrize(
    ("key", "value", "acting", "unused"),
    [
        (f"{MODEL}.pp_interleave_num", 2, {f"{SCHEDULE}.pipeline_interleave": True}, {SCHEDULE: None}),
        (f"{SCHEDULE}.pipeline_interleave", True, {f"{MODEL}.pp_interleave_num": 2}, ONE_STAGE),
        (f"{SCHEDULE}.pipeline_scheduler", "gpipe", {}, ONE_STAGE),
        (f"{SCHEDULE}.cache.transport_dtype", "bf16", {}, ONE_STAGE),
        ("parallel_config.model_parallel", 2, {}, ALONE),
        ("parallel.enable_parallel_optimizer", True, {}, ALONE),
        ("parallel_config.use_seq_parallel", True, {}, ONE_SHARD),
        ("parallel_config.vocab_emb_dp", False, {}, ONE_SHARD),
        ("parallel_config.model_parallel_axis", "heads", {}, ONE_SHARD),
        (
            "parallel.parallel_optimizer_config.gradient_accumulation_shard",
            True,
            {"parallel.enable_parallel_optimizer": True},
            {"parallel.enable_parallel_optimizer": False},
        ),
        ("recompute_config.select_recompute", True, {f"{MODEL}.fused_kernels": False}, {MODEL: None}),
        ("profile_stop_step", 5, {"profile": True}, {"profile": False}),
        ("eval_step_interval", 5, {}, {"do_eval": False}),
        ("input_data", "To be", {"run_mode": "predict"}, {"run_mode": "train"}),
        ("runner_wrapper.scale_sense.scale_window", 5, {}, {"runner_wrapper.scale_sense.scale_factor": 1}),
        (
            "runner_wrapper.scale_sense.scale_factor",
            4,
            {},
            {"runner_wrapper.scale_sense.type": "FixedLossScaleUpdateCell"},
        ),
        ("context.max_device_memory", "1GB", ASCEND, CPU),
        ("context.device_id", 1, ASCEND | {"use_parallel": False, "parallel_config": None}, CPU),
        ("lr_schedule.total_steps", 5, COSINE, {"lr_schedule.type": "constant"}),
        (
            f"{MODEL}.quant.training_mode",
            "train_kernel_exp",
            {f"{MODEL}.quant": {"enable": True, "protocol": "bitnet_b158"}},
            {f"{MODEL}.quant.decoder_x_mode": "ternary158"},
        ),
    ],
)
def test_a_key_that_another_section_leaves_unused_is_in_the_notice(caplog, key, value, acting, unused):
    parse_config(ON_RANKS, acting | {key: value})
    assert caplog.messages == []
    parse_config(ON_RANKS, acting | unused | {key: value})
    assert key in caplog.messages[0].replace(",", "").split()


def test_steps_beside_their_ratio_are_in_the_notice(caplog):
    parse_config({"lr_schedule": COSINE["lr_schedule"] | {"decay_ratio": 0.5, "decay_steps": 5}})
    assert caplog.messages == ["These keys have no effect here: lr_schedule.decay_steps"]


def test_keys_without_effect_are_listed_in_one_notice(caplog):
    schedule = {"type": "ConstantWarmUpLR", "learning_rate": 1, "lr_end": 0.1}
    parse_config({"use_legacy": False, "lr_schedule": schedule}, {f"{MODEL}.mamba.d_state": 8})
    assert caplog.messages == [f"These keys have no effect here: use_legacy, lr_schedule.lr_end, {MODEL}.mamba.d_state"]


def test_a_real_mindformers_file_loads_as_it_is_and_with_bdh_as_its_model(shared_data, tmp_path, caplog):
    assert load_config(shared_data("telechat3.yaml")).model_settings.num_key_value_heads == 8
    caplog.clear()
    lines = shared_data("telechat3.yaml").read_text(encoding="utf-8").splitlines()
    of_the_transformer = (
        "intermediate_size",
        "num_key_value_heads",
        "hidden_act",
        "rms_norm_eps",
        "position_embedding_type",
    )
    (path := tmp_path / "job.yaml").write_text(
        "\n".join(x for x in lines if not x.strip().startswith(of_the_transformer))
    )
    config = load_config(path, [f"{MODEL}.model_type=bdh"])
    assert (config.model_settings.n_embd, config.lr_schedule.learning_rate, config.global_batch_size) == (6144, 2e-4, 4)
    assert config.recompute_config.recompute == ((14, 14), (14, 14))
    assert len(caplog.messages) == 1


def test_the_resolved_file_repeats_the_job_without_a_notice(tmp_path, caplog):
    overrides = {
        "train_dataset.data_loader": {"type": "TextDataLoader", "source": "python_docs"},
        f"{MODEL}.sequence_kernel": "mamba1_selective_scan",
        "runner_wrapper.scale_sense": 4,
        "runner_config.max_steps": 5,
        "generation.prompt": "1e-4",
    }
    config = parse_config({}, overrides)
    (path := tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(path) == config
    assert dict(flatten(config.to_mapping()))["optimizer.eps"] == 1e-8
    assert caplog.messages == []


def test_the_config_yaml_of_a_released_run_loads_with_every_value():
    """Commit 7168f04 wrote the file. It has settings with which a new run would not start."""
    path = Path(__file__).with_name("released_config.yaml")
    written, loaded = read_yaml(path).values, dict(flatten(load_config(path).to_mapping()))
    assert {key: loaded[key] for key, _ in flatten(written)} == dict(flatten(written))


def test_an_access_token_is_never_written_or_shown():
    config = parse_config({"train_dataset": {"data_loader": HUB}})
    assert config.replace(seed=1).train_dataset.data_loader.token.get_secret_value() == "hf_secret"
    assert "hf_secret" not in dump_config(config) + repr(config) + str(config.to_mapping(stated_only=True))
    for wrong in ({"data_loader": [HUB]}, [HUB], {"data_loader": HUB | {"token": ["hf_secret"]}}):
        with pytest.raises(ConfigError) as error:
            parse_config({"train_dataset": wrong})
        assert "hf_secret" not in str(error.value) + str(error.value.__cause__)


@pytest.mark.parametrize(
    ("section", "unused", "waking"),
    [
        (f"{MODEL}.initialization", {"simple_normal_std": 0.5}, {"kind": "simple_normal"}),
        (f"{MODEL}.initialization.neuron_gains", {"log_sigma": 2}, {"kind": "heavy_tailed_log_normal"}),
        (f"{MODEL}.initialization.topology_prior", {"community_count": 8}, {"kind": "modular_bridges"}),
        (f"{MODEL}.initialization.firing_targets", {"x_target": 0.3}, {"kind": "gaussian_estimate"}),
        (f"{MODEL}.initialization.firing_targets", {"y_threshold": 0.3}, {"kind": "explicit_thresholds"}),
        ("train_dataset.data_loader", {"text_fields": ["a", "b"], "field_separator": " "}, {"template": None}),
    ],
)
def test_a_key_that_its_neighbour_leaves_unused_is_in_the_notice(caplog, section, unused, waking):
    job = {"train_dataset": {"data_loader": HUB | {"template": "{text}"}}}
    parse_config(parse_config(job, {section: unused | waking}).to_mapping())
    assert caplog.messages == []
    parse_config(job, {section: unused})
    assert caplog.messages == [f"These keys have no effect here: {', '.join(f'{section}.{key}' for key in unused)}"]


@pytest.mark.parametrize(("n_embd", "divisor"), [(100, 100), (72, 144), (10**30 + 1, 122)])
def test_a_headdim_that_fits_is_suggested_for_any_width(n_embd, divisor):
    with pytest.raises(ConfigError, match=f"; {divisor} does"):
        parse_model_settings({"n_embd": n_embd, "n_head": 1, "sequence_kernel": "mamba2_state_space_duality"})
