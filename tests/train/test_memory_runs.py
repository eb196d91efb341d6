"""Each state-space memory through a whole job: dropout, carried state, a resume, an export and decoding."""

import json

import numpy as np
import pytest

import dragon_ms
from dragon_ms.checkpoint import open_checkpoint
from dragon_ms.errors import DragonError
from dragon_ms.inference.scoring import LOSS_COLUMNS
from dragon_ms.model.loss import LanguageLoss
from dragon_ms.model.weights import initial_weights
from dragon_ms.ops.core.dropout import token_keys
from dragon_ms.run_folder.metrics import read_metrics
from tests.eager import eager_mode
from tests.model.memory_harness import MEMORIES, model_keys
from tests.ops.state_space.runs import assert_close, tensors
from tests.train.tiny import batch_of

STREAMS = {"tbptt_chunk_size": 8, "tbptt_persist_across_steps": True, "min_logical_block_size": 64}


def flags(memory):
    keys = {**MEMORIES[memory], "n_embd": 10, "latent_total": 40}
    options = [f"model.model_config.{key}={json.dumps(value)}" for key, value in keys.items()]
    return "--do_eval", False, "--options", f"training={json.dumps(STREAMS)}", *options


def losses(folder):
    return [record["loss"] for record in read_metrics(folder)]


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_job_learns_resumes_and_exports(memory, job, train, dragon, assert_same_run):
    train("whole", *flags(memory))
    train("broken", *flags(memory), "runner_config.max_steps=3")
    train("broken", "--resume_training", True, *flags(memory))
    assert_same_run("broken", "whole")
    assert losses(job / "whole")[-1] < losses(job / "whole")[0] - 0.5

    assert dragon("convert", "whole", "export").status == 0
    checkpoint, ids = open_checkpoint(job / "whole"), np.random.default_rng(0).integers(256, size=(2, 9))
    with eager_mode():
        model = dragon_ms.load("export")
        first = initial_weights(model.settings, seed=0)
        for name, weight in model.export_weights().items():
            np.testing.assert_array_equal(weight.ravel(), checkpoint.read(name).ravel())
            assert (weight.ravel() != first[name].ravel()).any(), name
        assert all(
            checkpoint.read(f"state.0.{spec.name}").any() for spec in model.settings.memory.state(model.settings)
        )

        stepper = model.stepper(model(ids[:, :5])[1])
        stepped = np.stack([stepper.step(column) for column in ids[:, 5:].T], axis=1)
        assert_close([stepped], [dragon_ms.load("export", fused_kernels=False)(ids)[0].asnumpy()[:, 5:]])


@pytest.mark.parametrize("memory", MEMORIES)
def test_dropout_acts_and_both_forms_drop_the_same_neurons(memory):
    batch = batch_of(np.random.default_rng(0).integers(16, size=(2, 9)))
    columns, keys = tensors(batch[name] for name in LOSS_COLUMNS), tensors([token_keys(0, 1, np.arange(2), 8)])[0]
    with eager_mode():
        plain, native = (
            LanguageLoss(dragon_ms.build_model(model_keys(memory) | {"dropout": 0.5, "fused_kernels": fused}))
            for fused in (False, True)
        )
        dropped = float(native(*columns, keys)[0])
        assert float(plain(*columns, keys)[0]) == pytest.approx(dropped, rel=1e-6)
        assert float(native(*columns, None)[0]) != pytest.approx(dropped, rel=1e-5)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_state_of_the_wrong_shape_is_refused_by_name(memory):
    model = dragon_ms.build_model({**MEMORIES[memory], "n_layer": 1, "n_embd": 10})
    position, (layer,) = model.initial_state(2)
    for place, spec in enumerate(model.settings.memory.state(model.settings)):
        wrong = (*layer[:place], np.zeros((*spec.shape(2)[:-1], 99), np.float32), *layer[place + 1 :])
        with pytest.raises(DragonError, match=rf"{spec.name} in layer 0 has shape \[.*99\]"):
            model(np.zeros((2, 3), np.int32), (position, (wrong,)))
