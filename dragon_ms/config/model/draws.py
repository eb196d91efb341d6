"""BDH's first weights, as the `initialization` table describes them: base draw, depth, neuron gains, topology."""

import math
from statistics import NormalDist

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from dragon_ms.config.model.core import CoreSettings

Matrix = NDArray[np.float32]

NEAR_CRITICAL_CAP = 0.02
CRITICAL_KINDS = ("near_critical", "headwise_semi_orthogonal")


def _base_std(settings: CoreSettings, critical_fan: int, glorot_variance: float) -> float:
    init = settings.initialization
    if init.kind in CRITICAL_KINDS:
        return min(NEAR_CRITICAL_CAP, critical_fan**-0.5)
    return math.sqrt(glorot_variance) if init.kind == "he_glorot" else init.simple_normal_std


def _depth_factor(settings: CoreSettings) -> float:
    init = settings.initialization
    scaling = init.residual_scaling
    by_depth = scaling.kind == "depth_scaled" or (scaling.kind == "family_default" and init.kind in CRITICAL_KINDS)
    return scaling.gain / math.sqrt(settings.n_layer * settings.fast_steps) if by_depth else scaling.gain


def _encoder_std(settings: CoreSettings) -> float:
    width = settings.n_embd
    return _base_std(settings, width + settings.latent_per_head, 2 / width) * _depth_factor(settings)


def _normal(rng: Generator, std: float, *shape: int) -> Matrix:
    values = rng.standard_normal(shape, np.float32)
    values *= std
    return values


def _semi_orthogonal(rng: Generator, rows: int, columns: int) -> Matrix:
    """Random orthogonal squares laid along the longer axis, scaled to entries of unit mean square."""
    side, length = min(rows, columns), max(rows, columns)
    squares, triangles = np.linalg.qr(rng.standard_normal((math.ceil(length / side), side, side)))
    squares *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]  # as Gram-Schmidt would give
    tall = (squares.reshape(-1, side)[:length] * math.sqrt(side)).astype(np.float32)
    return tall if rows >= columns else tall.T


def _neuron_gains(settings: CoreSettings, rng: Generator) -> Matrix:
    """[H, N]."""
    gains, shape = settings.initialization.neuron_gains, (settings.n_head, settings.latent_per_head)
    if gains.kind == "iid":
        return np.ones(shape, np.float32)
    drawn = np.minimum(rng.lognormal(0, gains.log_sigma, shape), gains.max_gain)
    return (drawn / max(np.sqrt(np.mean(drawn**2)), 1e-6)).astype(np.float32)


def _topology(settings: CoreSettings, neurons: int) -> Matrix:
    """[neurons, D], or something that broadcasts to it."""
    prior, width = settings.initialization.topology_prior, settings.n_embd
    if prior.kind == "iid":
        return np.ones((1, 1), np.float32)
    count = min(prior.community_count, neurons, width)
    together = (np.arange(neurons) * count // neurons)[:, None] == np.arange(width) * count // width
    mask = np.where(together, prior.intra_community_gain, prior.inter_community_gain)
    mask[neurons - math.floor(neurons * prior.bridge_fraction + 0.5) :] = prior.bridge_gain
    return (mask / np.sqrt(np.mean(mask**2))).astype(np.float32)


def _unit_matrix(settings: CoreSettings, rng: Generator, rows: int, columns: int) -> Matrix:
    if settings.initialization.kind == "headwise_semi_orthogonal":
        return _semi_orthogonal(rng, rows, columns)
    return _normal(rng, 1, rows, columns)


def embed(settings: CoreSettings, rng: Generator) -> Matrix:
    assert settings.vocab_size is not None
    width = settings.n_embd
    return _normal(rng, _base_std(settings, width, 1 / width), settings.vocab_size, width)


def lm_head(settings: CoreSettings, rng: Generator) -> Matrix:
    assert settings.vocab_size is not None
    fan = settings.n_embd + settings.vocab_size
    return _normal(rng, _base_std(settings, fan, 2 / fan), settings.n_embd, settings.vocab_size)


def encoder(settings: CoreSettings, rng: Generator) -> Matrix:
    width, neurons = settings.n_embd, settings.latent_per_head
    weight = np.stack([_unit_matrix(settings, rng, width, neurons) for _ in range(settings.n_head)])
    weight *= _encoder_std(settings) * _neuron_gains(settings, rng)[:, None]
    weight *= _topology(settings, neurons).T
    return weight


def decoder(settings: CoreSettings, rng: Generator) -> Matrix:
    width, neurons = settings.n_embd, settings.latent_total
    std = _base_std(settings, neurons + width, 2 / (neurons + width)) * _depth_factor(settings)
    weight = _unit_matrix(settings, rng, neurons, width)
    weight *= std * _neuron_gains(settings, rng).reshape(-1, 1)
    weight *= _topology(settings, neurons)
    return weight.reshape(settings.n_head, -1, width)


def firing_thresholds(settings: CoreSettings) -> tuple[float, float]:
    """The fixed thresholds of x and of the gate."""
    targets = settings.initialization.firing_targets
    if targets.kind == "explicit_thresholds":
        return targets.x_threshold, targets.y_threshold
    if targets.kind == "gaussian_estimate":
        drive = NormalDist(0, math.sqrt(settings.n_embd) * _encoder_std(settings))
        return drive.inv_cdf(1 - targets.x_target), drive.inv_cdf(1 - targets.y_target)
    return settings.relu_threshold, settings.relu_threshold
