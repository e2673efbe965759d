"""The optimisers' updates. Each returns new arrays, all of the weight's shape."""

from functools import cache

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.shares import launch_shares, load_share, store_share

__all__ = ["adam_step", "sgd_step"]

Pair = tuple[Real, Real]


def sgd_step(
    weight: DeviceArray, grad: DeviceArray, velocity: DeviceArray, lr: float, momentum: float
) -> tuple[DeviceArray, DeviceArray]:
    """Step along a decaying sum of the gradients so far."""
    updated = (empty_like(weight), empty_like(weight))
    launch_shares(_sgd, weight, grad, velocity, lr, momentum, updated)
    return updated


@cache
def _sgd(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(
        weight: Buffer,
        grad: Buffer,
        velocity: Buffer,
        lr: Real,
        momentum: Real,
        updated: tuple[Buffer, Buffer],
    ) -> None:
        my_weight = cuda.local.array(per_thread, real)
        my_grad = cuda.local.array(per_thread, real)
        my_velocity = cuda.local.array(per_thread, real)
        load_share(my_weight, weight)
        load_share(my_grad, grad)
        load_share(my_velocity, velocity)
        for k in range(per_thread):
            my_velocity[k] = momentum * my_velocity[k] + my_grad[k]
            my_weight[k] -= lr * my_velocity[k]
        store_share(updated[0], my_weight)
        store_share(updated[1], my_velocity)

    return kernel


def adam_step(
    weight: DeviceArray,
    grad: DeviceArray,
    mean: DeviceArray,
    square: DeviceArray,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    step: int,
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Step along the gradient's running mean, over the root of its running mean square.

    Both start at 0, and dividing by 1 - beta ** step takes that bias out.
    """
    rates = (1 - betas[0], 1 - betas[1])  # on the host: in float32, 1 - 0.999 keeps four digits
    corrections = (1 - betas[0] ** step, 1 - betas[1] ** step)
    updated = (empty_like(weight), empty_like(weight), empty_like(weight))
    launch_shares(_adam, weight, grad, mean, square, lr, betas, rates, corrections, eps, updated)
    return updated


@cache
def _adam(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(
        weight: Buffer,
        grad: Buffer,
        mean: Buffer,
        square: Buffer,
        lr: Real,
        betas: Pair,
        rates: Pair,
        corrections: Pair,
        eps: Real,
        updated: tuple[Buffer, Buffer, Buffer],
    ) -> None:
        my_weight = cuda.local.array(per_thread, real)
        my_grad = cuda.local.array(per_thread, real)
        my_mean = cuda.local.array(per_thread, real)
        my_square = cuda.local.array(per_thread, real)
        load_share(my_weight, weight)
        load_share(my_grad, grad)
        load_share(my_mean, mean)
        load_share(my_square, square)
        for k in range(per_thread):
            my_mean[k] = betas[0] * my_mean[k] + rates[0] * my_grad[k]
            my_square[k] = betas[1] * my_square[k] + rates[1] * my_grad[k] * my_grad[k]
            root = math.sqrt(my_square[k] / corrections[1])
            direction = (my_mean[k] / corrections[0]) / (root + eps)
            my_weight[k] -= lr * direction
        store_share(updated[0], my_weight)
        store_share(updated[1], my_mean)
        store_share(updated[2], my_square)

    return kernel
