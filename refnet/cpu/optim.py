"""The optimisers' updates. Each returns new arrays, all of the weight's shape."""

import numpy as np

from refnet.cpu.runtime import Array

__all__ = ["adam_step", "sgd_step"]


def sgd_step(
    weight: Array, grad: Array, velocity: Array, lr: float, momentum: float
) -> tuple[Array, Array]:
    """Step along a decaying sum of the gradients so far."""
    velocity = momentum * velocity + grad
    return weight - lr * velocity, velocity


def adam_step(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    step: int,
) -> tuple[Array, Array, Array]:
    """Step along the gradient's running mean, over the root of its running mean square.

    Both start at 0, and dividing by 1 - beta ** step takes that bias out.
    """
    rates = (1 - betas[0], 1 - betas[1])
    corrections = (1 - betas[0] ** step, 1 - betas[1] ** step)
    mean = betas[0] * mean + rates[0] * grad
    square = betas[1] * square + rates[1] * grad * grad
    direction = (mean / corrections[0]) / (np.sqrt(square / corrections[1]) + eps)
    return weight - lr * direction, mean, square
