"""The one tiny job that the trainer's tests vary. Each step graph takes seconds to compile."""

import numpy as np

from dragon_ms import runtime
from dragon_ms.config import parse_config
from dragon_ms.model.weights import initial_weights
from dragon_ms.parallel import World

MODEL = {"n_layer": 1, "n_embd": 16, "n_head": 2, "latent_total": 64, "seq_length": 16, "rotary_embedding": "rope"}
JOB = {
    "runner_config": {"batch_size": 2},
    "optimizer": {"weight_decay": 0.1},
    "model": {"model_config": {**MODEL, "dropout": 0.1}},
}


def tiny_config(overrides=(), **model):
    return parse_config(JOB, {**dict(overrides), **{f"model.model_config.{key}": model[key] for key in model}})


def make_step(config, weights=None):
    runtime.configure(config.context)
    from dragon_ms.train.step.train_step import TrainStep

    step = TrainStep(config, config.training_model_settings, World())
    step.load_weights(reader(weights or initial_weights(step.model.settings, config.seed)))
    return step


def reader(arrays):
    return lambda name, box: arrays[name][box]


def snapshot(step):
    return {name: np.array(getattr(tensor, "array", tensor)) for name, tensor in step.tensors().items()}


def batch_of(input_ids, labels=None, loss_mask=None, first_position=0):
    """Rows that start afresh at position 0, or go on from `first_position`."""
    if labels is None:
        input_ids, labels = input_ids[:, :-1], input_ids[:, 1:]
    positions = np.broadcast_to(first_position + np.arange(input_ids.shape[1]), input_ids.shape)
    columns = {"input_ids": input_ids, "labels": labels, "position_ids": positions, "resets": positions == 0}
    mask = np.ones(input_ids.shape) if loss_mask is None else loss_mask
    return {name: array.astype(np.int32) for name, array in columns.items()} | {"loss_mask": mask.astype(np.float32)}
