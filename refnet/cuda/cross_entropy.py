"""Softmax cross-entropy. As in NumPy, every kind of target first becomes one weighted target q."""

import math

import numpy as np
from numba import cuda
from numpy import float64

from refnet._util.dtypes import is_float_type
from refnet.cuda.convert import full
from refnet.cuda.grid import Array, cover, launch, unravel_3d
from refnet.cuda.log_softmax import max_and_log_sum_exp
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]


def cross_entropy_forward(
    logits: DeviceArray,
    target: DeviceArray,
    class_weight: DeviceArray | None,
    smoothing: float,
    loss_weight: float,
    divisor: int | None,
) -> tuple[DeviceArray, tuple[DeviceArray, ...]]:
    outer, n, inner = logits.shape
    class_weight = full((n,), 1, logits.dtype) if class_weight is None else class_weight
    q = _weighted_target(logits, target, class_weight, smoothing)
    losses, x_max, lse, sum_q = (empty((outer, 1, inner), logits.dtype) for _ in range(4))
    blocks, threads = cover(inner, outer)
    launch(cross_entropy_forward_kernel)[blocks, threads](logits, q, losses, x_max, lse, sum_q)

    loss, scale = empty((), logits.dtype), empty((), logits.dtype)
    count = full((), divisor or 0, np.float64)
    blocks, threads = cover(1)
    if divisor is None:
        launch(count_labels_kernel)[blocks, threads](target.reshape(-1), class_weight, count)
    launch(total_loss_kernel)[blocks, threads](losses.reshape(-1), loss_weight, count, loss, scale)
    return loss, (losses, x_max, lse, sum_q, scale)


@cuda.jit
def cross_entropy_forward_kernel(
    logits: Array, q: Array, losses: Array, x_max: Array, lse: Array, sum_q: Array
) -> None:
    """One thread computes the loss and the statistics of one position."""
    outer, n, inner = logits.shape
    j, i = cuda.grid(2)
    if i < outer and j < inner:
        x_max[i, 0, j], lse[i, 0, j] = max_and_log_sum_exp(logits[i, :, j])
        total_q, total_loss = float64(0), float64(0)
        for k in range(n):
            if q[i, k, j] != 0:  # A masked logit's nll is infinite, and 0 * inf is NaN.
                nll = lse[i, 0, j] - (logits[i, k, j] - x_max[i, 0, j])
                total_q += q[i, k, j]
                total_loss += q[i, k, j] * nll
        sum_q[i, 0, j], losses[i, 0, j] = total_q, total_loss


@cuda.jit
def count_labels_kernel(labels: Array, class_weight: Array, count: Array) -> None:
    """The only thread adds up the weights of the labels that are not ignored."""
    for label in labels:
        if label >= 0:
            count[0] += class_weight[label]


@cuda.jit
def total_loss_kernel(
    losses: Array, loss_weight: float, count: Array, loss: Array, scale: Array
) -> None:
    """The only thread adds up the losses of all the positions."""
    total = float64(0)
    for i in range(len(losses)):
        total += losses[i]
    scale[0] = loss_weight / (count[0] if count[0] else 1)
    loss[0] = total * scale[0]


def _weighted_target(
    logits: DeviceArray, target: DeviceArray, class_weight: DeviceArray, smoothing: float
) -> DeviceArray:
    q = empty_like(logits)
    kernel = dense_target_kernel if is_float_type(target.dtype) else label_target_kernel
    blocks, threads = cover(q.size)
    launch(kernel)[blocks, threads](target, class_weight, smoothing, q)
    return q


@cuda.jit
def dense_target_kernel(target: Array, class_weight: Array, smoothing: float, q: Array) -> None:
    """One thread computes one element of q."""
    index = cuda.grid(1)
    if index < q.size:
        i, k, j = unravel_3d(index, q.shape)
        q[i, k, j] = class_weight[k] * ((1 - smoothing) * target[i, k, j] + smoothing / q.shape[1])


@cuda.jit
def label_target_kernel(labels: Array, class_weight: Array, smoothing: float, q: Array) -> None:
    """One thread computes one element of q. An ignored label, -1, gives a row of zeros."""
    index = cuda.grid(1)
    if index < q.size:
        i, k, j = unravel_3d(index, q.shape)
        one_hot = 1 if labels[i, 0, j] == k else 0
        smoothed = (1 - smoothing) * one_hot + smoothing / q.shape[1]
        q[i, k, j] = class_weight[k] * smoothed if labels[i, 0, j] >= 0 else 0


def cross_entropy_backward(
    dloss: DeviceArray,
    logits: DeviceArray,
    target: DeviceArray,
    class_weight: DeviceArray | None,
    smoothing: float,
    statistics: tuple[DeviceArray, ...],
) -> DeviceArray:
    _, x_max, lse, sum_q, scale = statistics
    n = logits.shape[1]
    class_weight = full((n,), 1, logits.dtype) if class_weight is None else class_weight
    q = _weighted_target(logits, target, class_weight, smoothing)
    dlogits = empty_like(logits)
    blocks, threads = cover(logits.size)
    launch(cross_entropy_backward_kernel)[blocks, threads](
        dloss, logits, q, x_max, lse, sum_q, scale, dlogits
    )
    return dlogits


@cuda.jit
def cross_entropy_backward_kernel(
    dloss: Array,
    logits: Array,
    q: Array,
    x_max: Array,
    lse: Array,
    sum_q: Array,
    scale: Array,
    dlogits: Array,
) -> None:
    """One thread computes one element of dlogits."""
    index = cuda.grid(1)
    if index < logits.size:
        i, k, j = unravel_3d(index, logits.shape)
        p = math.exp((logits[i, k, j] - x_max[i, 0, j]) - lse[i, 0, j])
        via_lse = p * sum_q[i, 0, j] if sum_q[i, 0, j] != 0 else 0  # An ignored row may be NaN.
        dlogits[i, k, j] = dloss[0] * scale[0] * (via_lse - q[i, k, j])
