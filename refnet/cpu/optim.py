"""The optimisers' updates. Each returns new arrays, all of the weight's shape."""

import numpy as np

from refnet.cpu.moments import nan_if_infinite
from refnet.cpu.primitives import Array

__all__ = ["adam_step", "sgd_step"]


def sgd_step(
    weight: Array,
    grad: Array,
    velocity: Array,
    lr: float,
    momentum: float,
    weight_decay: float,
) -> tuple[Array, Array]:
    """SGD with momentum: step along the velocity, a decaying sum of the gradients so far.

    Weight decay adds the gradient of an L2 penalty, weight_decay / 2 * weight².
    """
    if weight_decay:
        grad = grad + weight_decay * weight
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
    weight_decay: float,
    decoupled: bool,
) -> tuple[Array, Array, Array]:
    """Adam (Kingma and Ba, 2015). `mean` and `square` are the gradient's first and second moments.

    Both are moving averages that start at 0. Dividing by 1 - beta ** step is the bias correction.
    Weight decay is an L2 penalty, which joins the gradient and so is normalised with it. If it is
    decoupled, it shrinks the weight directly. That is AdamW (Loshchilov and Hutter, 2019).
    A weight whose `square` has overflowed becomes NaN, and does not silently stop learning.
    """
    corrections = (1 - betas[0] ** step, 1 - betas[1] ** step)
    if decoupled:
        weight = (1 - lr * weight_decay) * weight
    elif weight_decay:
        grad = grad + weight_decay * weight
    mean = betas[0] * mean + (1 - betas[0]) * grad
    square = betas[1] * square + (1 - betas[1]) * grad * grad
    root = np.sqrt(nan_if_infinite(square)) / corrections[1] ** 0.5
    direction = (mean / corrections[0]) / (root + eps)
    return weight - lr * direction, mean, square
