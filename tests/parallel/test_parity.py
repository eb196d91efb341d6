"""Each layout, through MindSpore's partitioner on CPU ranks, against one process."""

import json
import os
from functools import partial

import numpy as np
import pytest

from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.errors import CheckpointError
from dragon_ms.parallel.cpu_cluster.processes import rank_tasks, run_together
from dragon_ms.planning.rehearsal import compare, rehearse
from dragon_ms.train.run_modes import run
from tests.data.corpora import write_corpus
from tests.parallel.jobs import job, train, without_layout
from tests.tiers import rare, slow


@pytest.mark.parametrize(
    "words",
    [
        "replicas",
        "data+optimizer",
        "neurons+sequence+vocabulary+recompute",
        slow("context"),
        "pipeline",
        slow("heads+sequence+vocabulary+select+plain"),
        slow("pipeline+interleave+seqpipe+deep"),
        slow("neurons+carried"),
        slow("data+optimizer+muon"),
        rare("data4+optimizer+pairs+bitnet"),
        slow("data+pipeline+optimizer+buffers"),
        rare("pipeline+offset+seqsmartvpp+deep"),
        rare("pipeline+gpipe"),
        rare("pipeline+interleave+seqvpp+deep"),
        rare("pipeline4+deep"),
        slow("heads+sequence+gated+zclip"),
        rare("context4+gated"),
        rare("context+neurons+gated+plain"),
        rare("neurons+carried+gated"),
        rare("data+optimizer+pipeline+recompute+gated+zclip+deep"),
        rare("replicas+gated+zclip"),
        rare("data+pipeline+gated+plain+deep"),
    ],
)
def test_a_layout_gives_the_losses_norms_and_tensors_of_one_process(words, trained):
    comparison = compare(trained(words), trained(without_layout(words)))
    assert len(comparison.figures) == 2 * 10 + 1  # each step's loss and norm, and the validation loss
    assert min(figure.alone for figure in comparison.figures if "norm" in figure.name) > 0.1  # so clipping acts
    assert comparison.agrees, comparison


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["neurons", "pipeline"])
def test_so_does_bfloat16_within_its_rounding(layout, trained):
    figures = compare(trained(f"{layout}+bfloat16"), trained("bfloat16")).figures
    assert len(figures) == 2 * 10 + 1
    assert all(figure.difference < 2**-6 for figure in figures), figures  # two of its steps
    assert not compare(trained(f"{layout}+bfloat16"), trained("")).agrees  # so the ranks did round


@pytest.mark.slow
@pytest.mark.parametrize("layout", [rare("data+optimizer"), "neurons", rare("pipeline")])
def test_so_does_a_low_bit_model_until_rounding_moves_a_code(layout, trained):
    comparison = compare(trained(f"{layout}+ternary"), trained("ternary"))
    assert comparison.agrees, comparison


def resumed(words, source, folder, **keys):
    start = {"load_checkpoint": str(source / "checkpoint/step_00000002"), "resume_training": True}
    return job(words, output_dir=str(folder), **start, **keys)


@pytest.mark.parametrize("words", ["data+optimizer", rare("data+optimizer+muon")])
def test_a_resume_on_the_same_layout_is_bit_exact(words, trained, tmp_path):
    first = trained(words)
    comparison = compare(train(resumed(words, first, tmp_path / "run")), first)
    assert [figure.name for figure in comparison.figures][:2] == ["step 3 loss", "step 3 gradient norm"]
    assert {figure.difference for figure in comparison.figures} | set(comparison.tensors.values()) == {0}


def test_a_job_resumes_under_another_layout(trained, tmp_path):
    folder = train(resumed("", trained("pipeline"), tmp_path / "run", auto_trans_ckpt=True))
    assert compare(folder, trained("")).agrees


@pytest.mark.slow
def test_a_transfer_under_a_layout_gives_one_processs_results(trained, tmp_path):
    transfer = {
        "match_fresh_rms": True,
        "fresh_top_heads": 1,
        "backbone_grad_scale": 0.5,
        "backbone_grad_scale_steps": 3,
    }
    config = job("neurons", load_checkpoint=str(trained("")), **{"training.init_transfer": transfer})
    assert rehearse(config, tmp_path).agrees


def test_another_number_of_ranks_needs_auto_trans_ckpt(trained, tmp_path):
    with pytest.raises(CheckpointError, match="--auto_trans_ckpt True"):
        train(resumed("", trained("pipeline"), tmp_path / "run"))


def test_each_rank_saves_its_slices_and_a_copy_is_saved_once(trained):
    folder = trained("data+optimizer")
    tensors = open_checkpoint(folder).record.tensors
    assert [(piece.size, piece.ranks) for piece in tensors["adam_m.encoder"].pieces] == [
        ((1, 16, 32), [0]),
        ((1, 16, 32), [1]),
    ]
    assert [piece.ranks for piece in open_checkpoint(trained("pipeline")).record.tensors["encoder"].pieces] == [[0]]
    assert sorted(os.listdir(folder / "strategy"))[:2] == ["ckpt_strategy_rank_0.ckpt", "ckpt_strategy_rank_1.ckpt"]
    steps = [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert steps == [*range(1, 11), 10]


@pytest.mark.slow
def test_evaluation_under_a_layout_gives_the_runs_last_loss_and_writes_nothing(trained, tmp_path):
    alone = trained("")
    config = job("neurons", run_mode="eval", load_checkpoint=str(alone), output_dir=str(tmp_path / "none"))
    first, _ = run_together(rank_tasks(partial(run, config), 2, tmp_path / "logs"))
    assert first.valid_loss == pytest.approx(open_checkpoint(alone).valid_loss, rel=1e-5)
    assert not config.output_dir.exists()


@pytest.mark.slow
def test_documents_and_uneven_masks_cross_the_ranks(tmp_path):
    random = np.random.default_rng(0)
    documents = [np.append(random.integers(1, 32, length), 0) for length in random.integers(1, 30, 200)]
    options = {"reset_attention_mask": True, "reset_position_ids": True, "eod_mask_loss": True, "eod": 0}
    options |= {"data_path": [write_corpus(tmp_path / "corpus", documents)], "split": "9, 1, 0"}
    loader = {"type": "BlendedMegatronDatasetDataLoader", "config": options}
    config = job("context", do_eval=False, **{"train_dataset.data_loader": loader})
    assert rehearse(config, tmp_path).agrees
