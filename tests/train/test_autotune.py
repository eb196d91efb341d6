"""The search for the batch size: its order, its report, and real probes."""

import json
import sys

import pytest

from dragon_ms.config.training.run import Autotune
from dragon_ms.train.setup import autotune
from dragon_ms.train.setup.autotune import Probe, run_probe, search
from tests.train.conftest import flags_of, interrupt_after
from tests.train.tiny import tiny_config


def tuned(target, **keys):
    return {"startup_autotune": {"enabled": True, "target_device_memory_mb": target, **keys}}


@pytest.mark.parametrize(
    ("least", "most", "room", "bisects", "tried", "chosen"),
    [
        (4, 20, 99, True, [4, 8, 16, 20], 20),
        (3, 24, 99, True, [3, 6, 12, 24], 24),
        (4, 32, 13, True, [4, 8, 16, 12, 14, 13], 13),
        (4, 32, 13, False, [4, 8, 16], 8),
        (4, 32, 3, True, [4], None),
    ],
)
def test_the_search_doubles_and_then_bisects(least, most, room, bisects, tried, chosen):
    seen, settings = [], Autotune(min_batch_size=least, binary_search=bisects)
    assert search(settings, most, lambda size: seen.append(size) or size <= room) == chosen
    assert seen == tried


def test_a_failed_probe_is_a_miss_and_a_resume_keeps_the_choice(train, dragon, job, monkeypatch, assert_same_run):
    probes = {
        1: Probe(1, "fit", 60, 50),
        2: Probe(2, "fit", 90, 80),
        4: Probe(4, "probe_failed"),
        3: Probe(3, "over_target", 120, 110),
    }
    monkeypatch.setattr(
        autotune, "run_probe", lambda config, size, rank: probes.pop(size)
    )  # each can be asked only once
    flags = ("--batch_size", 64, *flags_of(training={**tuned(100), "target_effective_batch_size": 2}))
    train("unbroken")
    interrupt_after(monkeypatch, (2, 5))

    train("run", *flags, status=143)
    (job / "run/checkpoint").rename(job / "lost")  # as if it had been killed before its first checkpoint
    for status in (143, 143, 0):
        train("run", *flags, "--resume_training", status=status)

    assert_same_run("run", "unbroken")
    manifest = json.loads((job / "run/config.json").read_text())
    report = manifest["startup_autotune"]
    assert (manifest["training_batch_size"], report["resolved_batch_size"], report["max_batch_size"]) == (2, 2, 64)
    assert [probe["status"] for probe in report["probes"]] == ["fit", "fit", "probe_failed", "over_target"]
    assert report["probes"][1] == {
        "batch_size": 2,
        "reserved_mb": 90,
        "in_use_mb": 80,
        "fit_target": True,
        "status": "fit",
    }
    assert dragon("train", "--config", "run/config.yaml", "--output_dir", "again", "--max_steps", 1).status == 0


def test_a_launch_that_saved_nothing_is_tuned_again_for_another_target(train, job, monkeypatch):
    def probe(config, size, rank):
        return Probe(
            size, "fit" if 40 * size <= config.training.startup_autotune.target_device_memory_mb else "over_target"
        )

    monkeypatch.setattr(autotune, "run_probe", probe)
    train("run", "--max_steps", 1, *flags_of(training=tuned(100)))
    (job / "run/checkpoint").rename(job / "lost")

    assert "Autotune: batch_size 1," in train("run", "--resume_training", *flags_of(training=tuned(50))).out


def test_the_fullest_replica_decides(monkeypatch):
    class WithAFullerPeer(autotune.World):
        def gather(self, value):
            is_over = isinstance(value, Probe) and value.batch_size > 3
            return [value, value._replace(status="over_target") if is_over else value]

    monkeypatch.setattr(autotune, "run_probe", lambda config, size, rank: Probe(size, "fit", 50, 50))
    config = tiny_config({"training": tuned(100, max_batch_size=8)})

    assert autotune.tune(config, WithAFullerPeer())["resolved_batch_size"] == 3


def test_a_probe_is_stopped_at_the_target_and_no_fit_is_an_error(train, job):
    err = train("run", *flags_of(training=tuned(30)), status=2).err
    assert "No batch_size from 1 to 2" in err and "30 MiB: batch_size 1: over_target" in err
    assert not (job / "run/config.json").exists()


def test_a_probe_that_the_system_kills_ends_nothing_else(shared_step, tmp_path, monkeypatch):
    (tmp_path / "python").write_text("#!/bin/sh\necho out of memory\nkill -9 $$\n")
    (tmp_path / "python").chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    probe = run_probe(tiny_config({"training": tuned(1000), "output_dir": str(tmp_path)}, vocab_size=16), 2)

    log = tmp_path / "log/rank_0/autotune_batch_2.log"
    assert str(probe) == f"batch_size 2: probe_failed (it ended with signal 9 (as when memory runs out); see {log})"
    assert log.read_text() == "out of memory\n"


@pytest.mark.slow
def test_real_probes_find_the_batch_that_fits(shared_step, tmp_path):
    def job_within(target):
        training = tuned(target, min_batch_size=4, max_batch_size=64, binary_search=False)
        return tiny_config(
            {"training": training, "output_dir": str(tmp_path)},
            vocab_size=16,
            latent_total=8192,
            seq_length=256,
            fused_kernels=False,
        )

    small, large = (run_probe(job_within(10**6), size) for size in (1, 4))
    assert large.reserved_mb - small.reserved_mb > 3 * 8  # x alone takes 8 MiB a row

    report = autotune.tune(job_within(round(large.reserved_mb + 30)), autotune.World())
    assert [probe["status"] for probe in report["probes"]] == ["fit", "over_target"]
    assert report["resolved_batch_size"] == 4
