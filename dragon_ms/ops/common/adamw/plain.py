"""The operators carry no logical axes: under a parallel layout the optimizer runs on whatever slices a rank holds."""

from mindspore import Parameter, Tensor, ops

from dragon_ms.ops.core.implementation import Implementation


class PlainAdamw(Implementation):
    def construct(
        self, weight: Parameter, mean: Parameter, square: Parameter, gradient: Tensor, scalars: Tensor
    ) -> Tensor:
        rate, beta1, beta2, eps, decay, mean_bias, square_bias, factor = ops.unstack(scalars)
        applies = factor != 0
        weighs = applies.astype(scalars.dtype)
        gradient = ops.masked_fill(gradient * factor, ops.logical_not(applies), 0.0)
        new_mean = mean + weighs * (1 - beta1) * (gradient - mean)
        new_square = square + weighs * (1 - beta2) * (gradient * gradient - square)
        # Before the first real update both biases are 0; a skipped step must not divide by them.
        direction = new_mean / (mean_bias + (1 - weighs)) / (ops.sqrt(new_square / (square_bias + (1 - weighs))) + eps)
        ops.assign(mean, new_mean)
        ops.assign(square, new_square)
        ops.assign(weight, weight - weighs * rate * (direction + decay * weight))
        return factor
