import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dragon_ms.cli.job import add_job_arguments, load_job
from dragon_ms.cli.main import COMMANDS
from dragon_ms.cli.megatron_flags import KEY_OF_TRAINING_FLAG
from dragon_ms.errors import ConfigError

REPOSITORY = Path(__file__).parents[2]
JOB = REPOSITORY / "configs/cpu/python_docs.yaml"


def job_of(*words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_job_arguments(parser)
    args, args.dotted_flags = parser.parse_known_args(["--config", str(JOB), *words])
    return load_job(args)


def test_help_and_a_wrong_key_need_no_heavy_import():
    code = f"""
import contextlib, sys
from dragon_ms.cli.main import main
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert main(["train", "--config", {str(JOB)!r}, "--sed", "1"]) == 2
sys.exit(", ".join(sorted({{"mindspore", "mindformers", "pyarrow", "tokenizers"}} & set(sys.modules))) or 0)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("usage: dragon ") == len(COMMANDS)


@pytest.mark.parametrize("entry", [["run_dragon.py"], ["-m", "dragon_ms", "train"]], ids=["script", "module"])
def test_a_mistake_gives_one_line_and_status_2(entry):
    command = [sys.executable, *entry, "--config", JOB, "--optimizer.epz", "1"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.partition(": ")[2] == "error: override: optimizer.epz is not a known key; did you mean eps?\n"


def test_text_that_the_locale_lacks_is_escaped(tmp_path):
    (tmp_path / "job.yaml").write_text(f"base_config: {JOB}\ngeneration: {{prompt: 龍}}", encoding="utf-8")
    command = [sys.executable, "-m", "dragon_ms", "recipe", tmp_path / "job.yaml", "--output", "-"]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert rb"prompt: \u9f8d" in result.stdout


@pytest.mark.parametrize("words", [("--debug", "train"), ("train", "--debug")])
def test_debug_lets_the_error_through(dragon, words):
    with pytest.raises(ConfigError):
        dragon(*words, "--config", "absent.yaml")


def test_no_command_lists_them_all(dragon):
    out = dragon().out
    assert [name for name in COMMANDS if name not in out] == []


@pytest.mark.parametrize("words", [("trian",), ("inspect", "a", "--jsn"), ("train",)])
def test_a_wrong_command_line_has_status_2(dragon, words):
    assert dragon(*words).status == 2


@pytest.mark.parametrize("flag", KEY_OF_TRAINING_FLAG)
def test_each_of_megatrons_flags_gets_a_key_that_exists(flag):
    key = KEY_OF_TRAINING_FLAG[flag].split()[0]
    with pytest.raises(ConfigError, match=f"{flag} is --{key}"):
        job_of(flag, "1", "--max-steps", "3")
    cosine = "lr_schedule={type: CosineWithWarmUpLR, learning_rate: 0.001}"
    loader = "train_dataset.data_loader={type: BlendedMegatronDatasetDataLoader, config: {data_path: [a]}}"
    try:
        job_of("--options", cosine, *[loader] * key.startswith("train_dataset"), f"{key}=1")
    except ConfigError as error:  # 1 is no value for some
        assert "not a known key" not in str(error)


def test_mindformers_flags_dotted_flags_and_options_all_set_keys():
    config = job_of(
        *("--device_target", "Ascend", "--resume_training", "True", "--do_eval", "False", "--auto_trans_ckpt"),
        *("--output_dir", "runs/1e-3", "--batch_size=3", "--predict_data", "ROMEO:", "a, b"),
        *("--model.model_config.relu_threshold", "-1e-2", "--generation.prompt", "To be: or not"),
        *("--optimizer.betas=[0.5, 0.6]", "--eval_step_interval", "7"),
        *("--options", "lr_schedule.learning_rate=1e-3", "use_parallel=True"),
    )
    assert (config.context.device_target, config.runner_config.batch_size) == ("Ascend", 3)
    assert (config.resume_training, config.do_eval, config.auto_trans_ckpt) == (True, False, True)
    assert (str(config.output_dir), config.input_data) == ("runs/1e-3", ("ROMEO:", "a, b"))
    assert (config.model_settings.relu_threshold, config.generation.prompt) == (-0.01, "To be: or not")
    assert (config.optimizer.betas, config.eval_step_interval) == ((0.5, 0.6), 7)
    assert (config.lr_schedule.learning_rate, config.use_parallel) == (0.001, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [(("--optimizer.eps",), "needs a value"), (("--generation.prompt", "two", "words"), "'words' follows no flag")],
)
def test_flags_and_values_must_pair_up(words, message):
    with pytest.raises(ConfigError, match=message):
        job_of(*words)


def test_running_out_of_memory_is_one_line(dragon, monkeypatch):
    def run(args):
        raise MemoryError("Unable to allocate 7 PiB")

    monkeypatch.setattr("dragon_ms.cli.inspect.run", run)
    status, _, err = dragon("inspect", "anything")
    assert (status, err.count("\n"), "out of memory (Unable to allocate 7 PiB)" in err) == (2, 1, True)


def test_a_tilde_that_names_no_user_is_part_of_the_name(dragon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRAGON_CACHE_DIR", "~draft_cache")
    (tmp_path / "~draft.txt").write_text("text")
    assert dragon("preprocess", "--input", "~draft.txt", "--output-prefix", "~draft").status == 0
    assert "~draft: dataset" in dragon("inspect", "~draft").out
    assert "~drafts does not exist" in dragon("convert", "~drafts", "new").err
