"""The command that users type, through MindSpore's Ascend backend, against one CPU process."""

import json
import shutil

import pytest

import dragon_ms
from dragon_ms.config import load_config
from dragon_ms.ops.backends.ascend.toolchain import interpreter_missing
from tests.parallel.jobs import MESH, MODEL
from tests.parallel.test_msrun import free_port
from tests.tiers import exhaustive
from tests.virtual.machines import ROOT, TEXT, assert_same_figures, figures, finish, start

pytestmark = pytest.mark.slow

CONFIG, RUN = ROOT / "configs/ascend/pretrain.yaml", "output/ascend_pretrain"
KERNELS = ("encode", "linear_attention", "gate_decode")
SHIPPED = "bfloat16", True  # this one goes on to a resume, a conversion and a sample
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
SMALL = {
    **{MODEL + "n_layer": 4, MODEL + "n_embd": 32, MODEL + "latent_total": 256, MODEL + "seq_length": 32},
    **{MODEL + "n_head": 2, "runner_config.batch_size": 1, MESH + "micro_batch_num": 2},
    "parallel.parallel_optimizer_config.parallel_optimizer_threshold": 0,
    "runner_config.max_steps": 10,
    "eval_step_interval": 5,
    "callbacks.CheckpointMonitor.save_checkpoint_steps": 4,
}


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


@pytest.fixture
def folder(dragon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT[:60_000], encoding="utf-8")
    words = "--documents", "paragraphs", "--append-eod", "--output-prefix", "data/pretrain"
    assert dragon("preprocess", "--input", "text.txt", *words).status == 0
    return tmp_path


def on_one_cpu(settings):
    alone = {"context.device_target": "CPU", "use_parallel": False, "generation.sample_after_training": False}
    dragon_ms.train(load_config(CONFIG, settings | alone | {"output_dir": "alone", MODEL + "fused_kernels": "auto"}))
    return "alone"


@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [
        SHIPPED,
        pytest.param("bfloat16", False, marks=exhaustive),
        pytest.param("float32", True, marks=exhaustive),
        pytest.param("float32", False, marks=exhaustive),
    ],
)
def test_eight_workers_train_resume_convert_and_sample(dtype, kernels, folder, dragon):
    if kernels and interpreter_missing():
        pytest.skip(interpreter_missing())
    settings = SMALL | {MODEL + "compute_dtype": dtype, MODEL + "fused_kernels": kernels}

    def msrun(*more, options=()):
        launcher = "msrun", "--worker_num", 8, "--local_worker_num", 8, "--join", True, "--master_port", free_port()
        job = ROOT / "run_dragon.py", "--config", CONFIG, *flags(settings), *more
        return finish(start(*launcher, *job, cwd=folder, options=options))

    log = msrun(options=("--trace", "trace"))

    assert_same_figures(folder / RUN, folder / on_one_cpu(settings), TOLERANCES[dtype])
    assert len(figures(folder / RUN)) == 22
    manifest = json.loads((folder / RUN / "config.json").read_text())
    assert {manifest["operator_backends"][name] for name in KERNELS} == {"triton" if kernels else "plain"}
    assert "virtual" in manifest["device"]["software"] and "virtual NPU" in log
    calls = [json.loads(line) for file in (folder / "trace").iterdir() for line in file.read_text().splitlines()]
    names = {call["name"] for call in calls}
    assert names >= {"GetNext", "AllReduce", "AllGather", "ReduceScatter", "Send", "Recv"}
    assert any(call["kind"] == "triton" for call in calls) == kernels

    if (dtype, kernels) != SHIPPED:
        return

    whole = figures(folder / RUN)
    shutil.rmtree(folder / RUN / "checkpoint/step_00000010")
    assert "step 8" in msrun("--resume_training", True)
    assert figures(folder / RUN) == whole

    assert dragon("convert", RUN, "export").status == 0
    sample = "generate", "export", "--prompt", "The ", "--max-tokens", 12, "--top-k", 1
    on_npu = finish(start("dragon", *sample, "--device_target", "Ascend", cwd=folder, options=("--devices", 1)))
    assert dragon(*sample).out in on_npu


@exhaustive
def test_two_nodes_of_two_workers(folder):
    settings = SMALL | {MESH + "model_parallel": 1, MODEL + "compute_dtype": "float32", MODEL + "fused_kernels": False}
    command, port = " ".join([str(ROOT / "run_dragon.py"), "--config", str(CONFIG), *flags(settings)]), free_port()
    script = ROOT / "scripts/msrun/multi_node.sh"

    # MindSpore deals out devices by host name, so the second node's workers ask for devices 2 and 3.
    nodes = [
        start(script, command, 4, 2, "127.0.0.1", port, node, f"node_{node}", True, 600, cwd=folder)
        for node in range(2)
    ]
    for node in nodes:
        finish(node)

    assert_same_figures(folder / RUN, folder / on_one_cpu(settings), TOLERANCES["float32"])
