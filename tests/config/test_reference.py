"""The generated settings reference and JSON Schema."""

from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from dragon_ms.config import load_config
from dragon_ms.config.loader.yaml_file import parse_yaml, read_yaml
from tools.settings_reference import generated_files, json_schema

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def schema():
    Draft202012Validator.check_schema(json_schema())
    return Draft202012Validator(json_schema())


def test_the_generated_files_are_current():
    stale = [name for name, text in generated_files().items() if (REPOSITORY / "docs" / name).read_text() != text]
    assert not stale, "run `make settings-reference`"


def test_the_schema_accepts_the_shipped_files_as_written_and_as_resolved(schema):
    for file in (REPOSITORY / "configs").rglob("*.yaml"):
        schema.validate(read_yaml(file).values)
    schema.validate(load_config(REPOSITORY / "configs/ascend/pretrain.yaml").to_mapping())


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("model: {model_config: {hidden_size: 8, compute_dtype: bf16, sequence_kernel: rwkv8_state_space}}", True),
        ("{use_legacy: false, load_checkpoint: '', runner_wrapper: {scale_sense: 1.0}, optimizer: }", True),
        ("{parallel: {parallel_mode: 1}, callbacks: [{type: CheckpointMonitor, keep_checkpoint_max: -1}]}", True),
        ("lr_schedule: {warmup_steps: 5}", True),
        ("lr_schedule: {warmup_step: 5}", False),
        ("{register_path: parts, callbacks: [{type: Count, path: steps.txt}]}", True),
        ("callbacks: [{type: MFLossMonitor, path: steps.txt}]", False),
        ("seeed: 1", False),
        ("runner_config: {batch_size: 0}", False),
        ("runner_config: 5", False),
        ("context: {device_target: TPU}", False),
    ],
)
def test_the_schema_takes_the_dialect_and_finds_mistakes(schema, text, is_valid):
    assert schema.is_valid(parse_yaml(text, "text").values) == is_valid
