"""A run from the command line: its files, its log, and the four run modes."""

import json
import re
import struct
import sys

import pytest

import dragon_ms
from dragon_ms.checkpoint import open_model
from tests.train.conftest import TEXT, records

LOG_LINE = re.compile(
    r"\{ Epoch:\[  1/  1\], step:\[ +(\d+)/   10\], loss:\[([\d.]+)/[\d.]+\], per_step_time: \d+ms, lr: \S+, "
    r"overflow cond: False, loss_scale: 1.0, global_norm: \[[\d.]+\], train_throughput_per_npu: [\d.]+T, "
    r"tokens/s/p: ([\d.]+), mfu: ([\d.]+)%\n +[\d.]+% \|[█ ]{50}\| [\d.]+ samples/s/p  \d+:\d\d:\d\d \}"
)


def events(path):
    """A record is its length (8 bytes), a checksum (4), the event, and another checksum."""
    from tensorboardX.proto.event_pb2 import Event  # MindSpore cannot be imported after protobuf

    data = path.read_bytes()
    while data:
        end = 12 + struct.unpack_from("Q", data)[0]
        yield Event.FromString(data[12:end])
        data = data[end + 4 :]


def test_a_run_fills_its_folder(train, job):
    out = train("run", "--callbacks.MFLossMonitor", "{per_print_times: 4, peak_tflops: 1e-6}").out
    steps, validations = records(job / "run", "train"), records(job / "run", "valid")

    assert list(steps) == list(range(1, 11))
    assert list(validations) == [4, 8, 10]
    assert validations[10]["loss"] < validations[4]["loss"] < steps[1]["loss"]
    assert [steps[number]["lr"] for number in (1, 4)] == [0, 0.01]
    assert len({record["batch_hash"] for record in steps.values()}) == 10
    assert all(0 < record["density_y"] < record["density_x"] < 1 for record in steps.values())
    assert sorted(path.name[-2:] for path in (job / "run/checkpoint").iterdir()) == ["04", "08", "10"]

    lines = {int(step): tuple(map(float, figures)) for step, *figures in LOG_LINE.findall(out)}
    assert list(lines) == [1, 4, 8, 10]
    loss, tokens_a_second, utilisation = lines[8]
    assert loss == pytest.approx(steps[8]["loss"], abs=1e-6)
    assert tokens_a_second == pytest.approx(32 / steps[8]["step_seconds"], abs=0.1)
    assert utilisation / 100 * 1e6 / tokens_a_second > 3 * (
        6 * 16 * 64 + 2 * 16 * 259
    )  # FLOPs a token, less the memory's
    log = (job / "run/log/rank_0/info.log").read_text()
    assert all(line in log for line in out.splitlines())

    (event_file,) = (job / "run/tensorboard").iterdir()
    scalars = {
        (value.tag, event.step): value.simple_value for event in events(event_file) for value in event.summary.value
    }
    assert scalars["loss", 7] == pytest.approx(steps[7]["loss"])
    assert scalars["validation-loss", 8] == pytest.approx(validations[8]["loss"])

    manifest = json.loads((job / "run/config.json").read_text())
    assert (manifest["run_name"], manifest["backend_name"]) == ("run", "cpu")
    assert manifest["data_fingerprint"] and manifest["operator_backends"]["encode"] in ("native", "plain")


def test_running_config_yaml_repeats_the_run(train, dragon, assert_same_run):
    train("run", "--max_steps", 5)
    assert dragon("train", "--config", "run/config.yaml", "--output_dir", "again").status == 0
    assert_same_run("again", "run")


def test_epochs_set_the_length_without_max_steps(train, job):
    (job / "corpus.txt").write_text(TEXT[:120])
    out = train("run", "--max_steps", "null", "--epochs", 2, "--do_eval", False).out

    last = max(records(job / "run", "train"))
    assert 3 <= last / 2 <= 4  # 108 training tokens, 32 a step
    assert f"Epoch:[  2/  2], step:[{last // 2:5d}/{last // 2:5d}]" in out
    assert not records(job / "run", "valid") and "Validation: none, because do_eval is off" in out


def test_a_terminal_gets_a_bar_and_the_log_file_the_lines(train, job, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    out = train("run").out

    assert "10/10" in out and "tokens/s" in out and "Epoch:" not in out
    assert "step:[   10/   10]" in (job / "run/log/rank_0/info.log").read_text()


def test_the_best_checkpoint_outlives_newer_ones(train, job):
    schedule = "{type: ConstantWarmUpLR, learning_rate: 3, warmup_steps: 0}"
    train("first", "--max_steps", 4)
    train("first", "--resume_training", "--lr_schedule", schedule, "--callbacks.0.keep_checkpoint_max", 1)

    assert sorted(path.name[-2:] for path in (job / "first/checkpoint").iterdir()) == ["04", "10"]


def test_python_trains_loads_and_closes_with_a_sample(job, reused_graphs, capsys):
    sample = {"sample_after_training": True, "prompt": "7 and", "max_chars": 12}
    result = dragon_ms.train(dragon_ms.load_config("job.yaml", {"generation": sample}))

    assert (result.step, result.valid_loss) == (10, records(job / "output", "valid")[10]["loss"])
    assert result.texts[0].startswith("7 and") and len(result.texts[0]) == 17
    assert "Sample:\n7 and" in capsys.readouterr().out
    assert dragon_ms.load(result.checkpoint).settings.vocab_size == 259


def test_eval_gives_the_runs_validation_loss_and_writes_nothing(train, dragon, job):
    train("run")
    loss = records(job / "run", "valid")[8]["loss"]
    before = (job / "run/config.yaml").read_text()

    out = train("run", "--run_mode", "eval", "--load_checkpoint", "run/checkpoint/step_00000008").out
    figures = json.loads(dragon("eval", "run/checkpoint/step_00000008", "--json").out)

    assert f"loss {loss:.4f}, perplexity" in out
    assert figures["loss"] == pytest.approx(loss, rel=1e-6)
    assert (job / "run/config.yaml").read_text() == before


def test_eval_holds_a_run_to_its_own_validation_data_but_scores_any_other(train, job):
    def evaluate(path, status):
        dataset = json.dumps({"data_loader": {"type": "TextDataLoader", "path": path}})
        return train("run", "--eval_dataset", dataset, "--run_mode", "eval", status=status)

    (job / "valid.txt").write_text("The dragon sleeps under the hill.\n" * 4)
    train("run", "--eval_dataset", json.dumps({"data_loader": {"type": "TextDataLoader", "path": "valid.txt"}}))
    for name in ("valid.txt", "other.txt"):
        (job / name).write_text("The dragon wakes.\n" * 8)

    assert "has changed since the checkpoint was saved" in evaluate("valid.txt", 2).err
    assert "perplexity" in evaluate("other.txt", 0).out


def test_eval_finds_a_runs_data_from_another_folder(train, dragon, job, monkeypatch):
    train("output/run")
    monkeypatch.chdir("output")

    figures = json.loads(dragon("eval", "run", "--json").out)

    assert figures["loss"] == pytest.approx(records(job / "output/run", "valid")[10]["loss"], rel=1e-6)


def test_predict_prints_only_the_continued_prompts(train):
    train("run")
    out = train("run", "--run_mode", "predict", "--predict_data", "1 and", "22 and", "--predict_length", 3).out
    assert re.fullmatch(r"--- 1 of 2 ---\n1 and.+\n--- 2 of 2 ---\n22 and.+\n", out, re.DOTALL)


def test_a_fine_tune_takes_weights_settings_and_vocabulary_from_its_parent(train, job):
    train("parent", "--tokenizer.type", "char")
    (job / "corpus.txt").write_text(TEXT[7:])  # a vocabulary fitted to this has another order
    flags = ("--run_mode", "finetune", "--load_checkpoint", "parent", "--tokenizer.type", "char", "--model", "null")
    train("child", *flags, "--max_steps", 1)  # the first step's rate is 0
    parent, child = open_model(job / "parent"), open_model(job / "child")

    assert (child.step, child.meta["counters"]["updates"], child.settings) == (1, 1, parent.settings)
    assert all((child.weights[name] == weight).all() for name, weight in parent.weights.items())
    assert (child.tokenizer_dir / "vocab.json").read_text() == (parent.tokenizer_dir / "vocab.json").read_text()

    (job / "parent").rename(job / "moved")
    assert "Resuming after step 1" in train("child", *flags, "--max_steps", 2, "--resume_training").out


def test_a_kernel_override_is_for_training_only(train, job):
    kernel = {"memory_system": "linear_attention", "executor": "dense_score_short_context"}
    train("run", "--max_steps", 2, "--do_eval", False)
    train("dense", "--max_steps", 2, "--do_eval", False, "--training.sequence_kernel_override", json.dumps(kernel))

    assert json.loads((job / "dense/config.json").read_text())["kernel_spec"]["sequence_kernel"] == kernel
    assert open_model(job / "dense").settings.sequence_kernel.executor == "reference"
    assert records(job / "dense", "train")[2]["loss"] == pytest.approx(records(job / "run", "train")[2]["loss"])


def test_profile_records_the_operators_of_the_chosen_steps(train, job):
    train("run", "--profile", "--profile_start_step", 2, "--profile_stop_step", 3, "--max_steps", 3)
    (table,) = (job / "run/profile/rank_0").rglob("cpu_op_type_info_0.csv")
    assert "ReduceSum" in table.read_text()
