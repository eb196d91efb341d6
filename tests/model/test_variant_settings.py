"""What follows from the variants' settings without a framework: sizes, work, refusals and the manifest."""

import re
from pathlib import Path

import numpy as np
import pytest

from dragon_ms.config import parse_config, parse_model_settings
from dragon_ms.errors import ConfigError
from dragon_ms.model.state import layer_state_specs, state_layout
from dragon_ms.train.setup.manifest import build_manifest

ON = {"enabled": True}
BLOCKS = {"residual_connector": "block_attention_residual", "block_attention_residual": ON}
MESH = {"use_parallel": True, "parallel_config.micro_batch_num": 2}
FEATURES = {
    "gating": {"gating": ON},
    "latent_fanout_schedule": {"latent_fanout_schedule": {"type": "geometric", "min_latent_total": 256}},
    "rollout_fast_steps_per_slow_step": {"rollout_fast_steps": 2},
    "y_neuron_recurrence": {"y_sparse_recurrence": ON},
    "clocked_slow_memory": {"clocked_slow_memory": ON},
    "summary_memory": {"summary_memory": ON},
    "residual_connector": BLOCKS,
    "quant": {"quant": {"enable": True, "protocol": "bitnet_b158"}},
    "rho": {"rho": {"precision": "bf16"}},
}
LAYOUTS = {
    "semi_auto_parallel": {"parallel_config.data_parallel": 2},
    "model_parallel": {"parallel_config.model_parallel": 2},
    "context_parallel": {"parallel_config.context_parallel": 2},
    "pipeline_stage": {"parallel_config.pipeline_stage": 2},
}


def job(model, overrides=()):
    return parse_config({"model": {"model_config": model}}, dict(overrides))


def fanout(**schedule):
    return {"latent_fanout_schedule": schedule}


def test_fanout_schedules():
    def totals(layers, neurons, **schedule):
        return parse_model_settings({"n_layer": layers, "latent_total": neurons, **fanout(**schedule)}).latent_totals

    example = (8192, 9984, 12288, 14848, 18176, 22016, 26880, 32768)
    assert totals(8, 32768, type="geometric", min_latent_total=8192) == example
    assert totals(1, 1024, type="geometric", min_latent_total=256) == (1024,)
    assert totals(3, 1024, type="late_layer", base_latent_total=512, last_layers=2) == (512, 1024, 1024)


def test_a_tie_in_the_geometric_schedule_goes_down():
    keys = {"n_layer": 3, "n_embd": 2, "n_head": 1, "latent_total": 4, **fanout(type="geometric", min_latent_total=2)}
    assert parse_model_settings(keys).latent_totals == (2, 2, 4)  # the root of 8 rounds to 3


def test_the_default_alibi_decays():
    settings = parse_model_settings({})
    decays = np.exp(settings.memory.log_decay(settings))
    np.testing.assert_allclose(decays, [0.3679, 0.4313, 0.4931, 0.5518], atol=5e-5)


def test_the_candidates_of_the_worked_example():
    history = parse_model_settings(BLOCKS).connector.history
    assert [list(span) for span in history.candidates(4)] == [[0, 1], [2], [3], [4]]


def test_flops_count_how_often_each_block_runs():
    def layers(**keys):
        shape = {"n_layer": 2, "vocab_size": 1, "sequence_kernel": "rwkv8_state_space"}
        return (parse_model_settings(shape | keys).forward_flops_per_token() - 2 * 256) / (10 * 256 * 1024)

    assert layers() == 2
    assert layers(rollout_fast_steps=4) == 8
    assert layers(**fanout(type="geometric", min_latent_total=256)) == 1.25
    assert layers(rollout_fast_steps=2, clocked_slow_memory=ON | {"last_layers": 1}) == 2.25
    assert 6 < layers(residual_connector="mhc", mhc=ON | {"num_streams": 2, "num_views": 3}) < 6.01


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (fanout(type="geometric", min_latent_total=300), "min_latent_total is 300, not a multiple of 256"),
        (fanout(type="late_layer", base_latent_total=2048, last_layers=1), "more than the model's 1024 neurons"),
        (fanout(type="linear"), "type is 'linear', but must be one of"),
        ({"n_embd": 4, "rotary_embedding": "rope", **fanout(type="geometric", min_latent_total=4)}, "rotates pairs"),
        ({"rollout_fast_steps": 3}, "must be one of 1, 2, 4, 8, 16"),
        ({"summary_memory": ON | {"chunk_tokens": 0}}, "chunk_tokens must be greater than 0"),
        ({"summary_memory": ON | {"write_trigger_token_ids": []}}, "write_trigger_token_ids"),
        ({"summary_memory": ON | {"write_trigger_text": ""}}, "write_trigger_text"),
        ({"vocab_size": 9, "summary_memory": ON | {"write_trigger_token_ids": [9]}}, "outside the vocabulary of 9"),
        ({"y_neuron_recurrence": ON | {"state_decay": 1.5}}, "state_decay must be less than or equal to 1"),
        ({"residual_connector": "mhc"}, "is mhc, which needs its table"),
        ({"attention_residual": ON}, "but residual_connector is vanilla"),
        (BLOCKS | {"block_attention_residual": ON | {"num_heads": 3}}, "is 3, which does not divide n_embd"),
        ({"mhc": ON | {"add_branch_out_to_residual": False, "coefficient_policy": "dynamic_positive"}}, "output away"),
        ({"mhc": ON | {"add_branch_out_to_residual": False, "num_streams": 3, "num_views": 2}}, "use 1 or 3"),
    ],
)
def test_bad_settings_name_their_cause(keys, message):
    with pytest.raises(ConfigError, match=message):
        parse_model_settings(keys)


def test_the_block_residual_cache_needs_its_connector():
    pipeline = MESH | LAYOUTS["pipeline_stage"]
    with pytest.raises(ConfigError, match="needs the model's residual_connector to be block_attention_residual"):
        job({}, pipeline | {"parallel.pipeline_config.communication": "block_residual_cache"})
    with pytest.raises(ConfigError, match="needs communication: block_residual_cache"):
        job(BLOCKS, pipeline | {"parallel.pipeline_config.cache.enabled": True})


def test_a_trigger_text_needs_a_tokenizer_and_replaces_the_ids():
    settings = parse_model_settings({"summary_memory": ON | {"write_trigger_text": "ab"}})
    with pytest.raises(ConfigError, match="no tokenizer here"):
        layer_state_specs(settings)
    encoded = settings.with_token_ids(str.encode)
    assert encoded.summary_memory.write_trigger_token_ids == (97, 98)
    assert encoded.with_token_ids(lambda _: [7]).summary_memory.write_trigger_token_ids == (7,)
    assert encoded.differences(settings) == {}


def test_differences_see_a_variant_but_not_an_idle_table():
    plain = parse_model_settings({})
    assert plain.differences(parse_model_settings({"summary_memory": {"chunk_tokens": 2}})) == {}
    for keys in FEATURES.values():
        assert plain.differences(parse_model_settings(keys))
        assert parse_model_settings(keys).differences(plain)


def test_the_table_in_the_docs_shows_what_is_refused():
    text = (Path(__file__).parents[2] / "docs" / "model.md").read_text()
    text = text.partition("## What combines with what")[2].partition("\n## ")[0]
    rows = [re.findall(r"[\w-]+", line) for line in text.splitlines() if line.startswith("| ")]
    header, refused = rows[0][1:], set()
    assert [row[0] for row in rows[1:]] == [*FEATURES, *LAYOUTS]
    for other, *marks in rows[1:]:
        for feature, mark in zip(header, marks, strict=True):
            arguments = FEATURES[feature] | FEATURES.get(other, {}), MESH | LAYOUTS[other] if other in LAYOUTS else {}
            if mark == "no":
                refused.add(frozenset((feature, other)))
                with pytest.raises(ConfigError, match=r"cannot be combined with|context_parallel passes"):
                    job(*arguments)
            else:
                job(*arguments)
    variants = [item for keys in FEATURES.values() for item in parse_model_settings(keys).variants.items()]
    assert refused == {frozenset((key, other)) for key, variant in variants for other in variant.conflicts}


def test_the_manifest_gives_each_layers_true_state():
    keys = {
        **{"n_layer": 2, "n_embd": 32, "n_head": 2, "rotary_embedding": "pope", "residual_connector": "mhc"},
        **fanout(type="geometric", min_latent_total=64),
        "mhc": ON | {"num_streams": 4, "num_views": 3},
        "summary_memory": ON | {"last_layers": 1, "write_trigger_token_ids": [1, 2, 3]},
    }
    first, last = state_layout(parse_model_settings(keys))["layers"]

    def sizes(layer):
        return {tensor["name"]: {axis["name"]: axis["size"] for axis in tensor["axes"]} for tensor in layer["tensors"]}

    assert (first["latent_total"], first["latent_per_head"], last["latent_total"]) == (64, 32, 128)
    assert sizes(first) == {"rho": {"batch_views": None, "heads": 2, "latent_per_head": 64, "dense_dim": 32}}
    assert list(sizes(last)) == ["rho", *(f"summary_memory_{name}" for name in ("hidden", "sum", "matches", "tokens"))]
    assert sizes(last)["summary_memory_hidden"] == {"batch": None, "streams": 3, "time": 1, "dense_dim": 32}


def test_the_manifest_of_fast_steps_and_of_a_cached_pipeline():
    fast = build_manifest(job({"rollout_fast_steps": 4}))
    assert fast["kernel_spec"]["rollout_fast_steps_per_slow_step"] == 4
    assert fast["overrides"]["rollout_fast_steps_per_slow_step"] == 4

    cache = ON | {"policy": "resident_block_summaries", "max_inflight_microbatches": 2, "transport_dtype": "bf16"}
    pipeline = {"parallel.pipeline_config": {"communication": "block_residual_cache", "cache": cache}}
    mesh = MESH | LAYOUTS["pipeline_stage"] | LAYOUTS["semi_auto_parallel"]
    manifest = build_manifest(job(BLOCKS | {"n_layer": 2}, mesh | pipeline))
    expected = {
        **{"enabled": True, "stage_count": 2, "microbatches": 2, "communication": "block_residual_cache"},
        "cache_transport_dtype": "bf16",
    }
    assert {key: manifest["parallel_spec"][f"pipeline_{key}"] for key in expected} == expected
    assert (manifest["training_execution_form"], manifest["overrides"]["block_attention_residual"]) == ("pipeline", ON)
