"""The optimisers' updates, with a thread for each element of a weight."""

import math

from numba import cuda

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.moments import nan_if_infinite
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["adam_step", "sgd_step"]


def sgd_step(
    weight: DeviceArray,
    grad: DeviceArray,
    velocity: DeviceArray,
    lr: float,
    momentum: float,
    weight_decay: float,
) -> tuple[DeviceArray, DeviceArray]:
    new = empty_like(weight), empty_like(velocity)
    blocks, threads = cover(weight.size)
    launch(sgd_kernel)[blocks, threads]((weight, grad, velocity), lr, momentum, weight_decay, new)
    return new


@cuda.jit
def sgd_kernel(
    old: tuple[Array, ...], lr: float, momentum: float, weight_decay: float, new: tuple[Array, ...]
) -> None:
    """One thread updates one weight and its velocity."""
    i = cuda.grid(1)
    if i < len(old[0]):
        weight, grad, velocity = old[0][i], old[1][i], old[2][i]
        if weight_decay:
            grad = grad + weight_decay * weight
        velocity = momentum * velocity + grad
        new[0][i], new[1][i] = weight - lr * velocity, velocity


def adam_step(
    weight: DeviceArray,
    grad: DeviceArray,
    mean: DeviceArray,
    square: DeviceArray,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    step: int,
    weight_decay: float,
    decoupled: bool,
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    corrections = (1 - betas[0] ** step, 1 - betas[1] ** step)
    new = empty_like(weight), empty_like(mean), empty_like(square)
    blocks, threads = cover(weight.size)
    launch(adam_kernel)[blocks, threads](
        (weight, grad, mean, square), lr, betas, eps, corrections, weight_decay, decoupled, new
    )
    return new


@cuda.jit
def adam_kernel(
    old: tuple[Array, ...],
    lr: float,
    betas: tuple[float, float],
    eps: float,
    corrections: tuple[float, float],
    weight_decay: float,
    decoupled: bool,
    new: tuple[Array, ...],
) -> None:
    """One thread updates one weight and its two moments."""
    new_weight, new_mean, new_square = new
    i = cuda.grid(1)
    if i < len(new_weight):
        weight, grad, mean, square = old[0][i], old[1][i], old[2][i], old[3][i]
        if decoupled:
            weight = (1 - lr * weight_decay) * weight
        elif weight_decay:
            grad = grad + weight_decay * weight
        new_mean[i] = betas[0] * mean + (1 - betas[0]) * grad
        new_square[i] = betas[1] * square + (1 - betas[1]) * grad * grad
        root = math.sqrt(nan_if_infinite(new_square[i]) / corrections[1])
        direction = (new_mean[i] / corrections[0]) / (root + eps)
        new_weight[i] = weight - lr * direction
