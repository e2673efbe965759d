"""The optimisers' updates. Each returns new arrays, all of the weight's shape.

An update reads up to four arrays and writes up to three, which the plain kernels do one element at
a time. Their scalars also make the arithmetic float64. Here the loads and stores are vectorised,
the arithmetic is in the compute type, and the host works out the scalars that all the threads
share.
"""

from functools import cache

from refnet.cuda.language import Real, cuda, math
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.elementwise import launch_elementwise, load_fragment, store_fragment
from refnet.cuda.tuned.device.moments import nan_if_infinite

__all__ = ["adam_step", "sgd_step"]

Pair = tuple[Real, Real]


def sgd_step(
    weight: DeviceArray,
    grad: DeviceArray,
    velocity: DeviceArray,
    lr: float,
    momentum: float,
    weight_decay: float,
) -> tuple[DeviceArray, DeviceArray]:
    """SGD with momentum: step along the velocity, a decaying sum of the gradients so far.

    Weight decay adds the gradient of an L2 penalty, weight_decay / 2 * weight².
    """
    updated = (empty_like(weight), empty_like(weight))
    launch_elementwise(_sgd, weight, grad, velocity, lr, momentum, weight_decay, updated)
    return updated


@cache
def _sgd(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def sgd_step_kernel(
        weight: Buffer,
        grad: Buffer,
        velocity: Buffer,
        lr: Real,
        momentum: Real,
        weight_decay: Real,
        updated: tuple[Buffer, Buffer],
    ) -> None:
        my_weight = cuda.local.array(per_thread, real)
        my_grad = cuda.local.array(per_thread, real)
        my_velocity = cuda.local.array(per_thread, real)
        load_fragment(my_weight, weight)
        load_fragment(my_grad, grad)
        load_fragment(my_velocity, velocity)
        for k in range(per_thread):
            if weight_decay:
                my_grad[k] += weight_decay * my_weight[k]
            my_velocity[k] = momentum * my_velocity[k] + my_grad[k]
            my_weight[k] -= lr * my_velocity[k]
        store_fragment(updated[0], my_weight)
        store_fragment(updated[1], my_velocity)

    return sgd_step_kernel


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
    """Adam (Kingma and Ba, 2015). `mean` and `square` are the gradient's first and second moments.

    Both are moving averages that start at 0. Dividing by 1 - beta ** step is the bias correction.
    Weight decay is an L2 penalty, which joins the gradient and so is normalised with it. If it is
    decoupled, it shrinks the weight directly. That is AdamW (Loshchilov and Hutter, 2019).
    A weight whose `square` has overflowed becomes NaN, and does not silently stop learning.
    """
    # The host subtracts in float64, because in float32 1 - 0.999 keeps only four digits.
    rates = (1 - betas[0], 1 - betas[1])
    corrections = (1 - betas[0] ** step, 1 - betas[1] ** step)
    updated = (empty_like(weight), empty_like(weight), empty_like(weight))
    scalars = (lr, betas, rates, corrections, eps, weight_decay, 1 - lr * weight_decay)
    launch_elementwise(_adam, weight, grad, mean, square, *scalars, updated, decoupled=decoupled)
    return updated


@cache
def _adam(real: Real, per_thread: int, decoupled: bool) -> Kernel:
    @cuda.jit
    def adam_step_kernel(
        weight: Buffer,
        grad: Buffer,
        mean: Buffer,
        square: Buffer,
        lr: Real,
        betas: Pair,
        rates: Pair,
        corrections: Pair,
        eps: Real,
        weight_decay: Real,
        shrinkage: Real,
        updated: tuple[Buffer, Buffer, Buffer],
    ) -> None:
        my_weight = cuda.local.array(per_thread, real)
        my_grad = cuda.local.array(per_thread, real)
        my_mean = cuda.local.array(per_thread, real)
        my_square = cuda.local.array(per_thread, real)
        load_fragment(my_weight, weight)
        load_fragment(my_grad, grad)
        load_fragment(my_mean, mean)
        load_fragment(my_square, square)
        for k in range(per_thread):
            if decoupled:
                my_weight[k] *= shrinkage
            elif weight_decay:
                my_grad[k] += weight_decay * my_weight[k]
            my_mean[k] = betas[0] * my_mean[k] + rates[0] * my_grad[k]
            my_square[k] = betas[1] * my_square[k] + rates[1] * my_grad[k] * my_grad[k]
            root = math.sqrt(nan_if_infinite(my_square[k])) / math.sqrt(corrections[1])
            direction = (my_mean[k] / corrections[0]) / (root + eps)
            my_weight[k] -= lr * direction
        store_fragment(updated[0], my_weight)
        store_fragment(updated[1], my_mean)
        store_fragment(updated[2], my_square)

    return adam_step_kernel
