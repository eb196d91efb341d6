import numpy as np

from dragon_ms.ops.core.reference import Array


def forward(weight: Array, mean: Array, square: Array, gradient: Array, scalars: Array) -> tuple[Array, Array, Array]:
    rate, beta1, beta2, eps, decay, mean_bias, square_bias, factor = scalars
    if factor == 0:
        return weight, mean, square
    mean = beta1 * mean + (1 - beta1) * factor * gradient
    square = beta2 * square + (1 - beta2) * (factor * gradient) ** 2
    return weight * (1 - rate * decay) - rate * mean / mean_bias / (np.sqrt(square / square_bias) + eps), mean, square
