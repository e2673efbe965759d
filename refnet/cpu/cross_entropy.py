"""Softmax cross-entropy.

Labels, dense targets, class weights and smoothing all come down to one thing: the *mass* that each
class has in the loss. With p = softmax(logits), the loss at one position and its gradient are

    -sum(mass * log(p))        and        p * sum(mass) - mass
"""

import numpy as np

from refnet.cpu.log_softmax import log_of_total
from refnet.cpu.runtime import Array, row_max, row_sum

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]


def cross_entropy_forward(
    logits: Array,
    target: Array,
    class_weight: Array | None,
    smoothing: float,
    loss_weight: float,
    divisor: int | None,
) -> tuple[Array, tuple[Array, ...]]:
    """loss = sum(losses) * loss_weight / divisor. With no divisor, the labels are counted.

    logits: (outer, n, inner). class_weight: (n,). loss and scale: ().
    target: as logits, or (outer, 1, inner) integer labels with -1 for "ignored".
    The other statistics: (outer, 1, inner).
    """
    peak = row_max(logits)
    shifted = logits - peak
    log_total = log_of_total(shifted)
    surprise = np.subtract(log_total, shifted, out=shifted)  # -log(p)
    mass = _mass(logits, target, class_weight, smoothing)
    total_mass = row_sum(mass)
    losses = row_sum(_weigh(mass, surprise))

    counts = np.ones_like(losses)
    if divisor is None:
        counts = np.where(target < 0, 0, counts if class_weight is None else class_weight[target])
    loss, scale = _normalize(losses.sum(), counts.sum(), loss_weight, divisor)
    return loss, (losses, peak, log_total, total_mass, scale)


def _mass(logits: Array, target: Array, class_weight: Array | None, smoothing: float) -> Array:
    """class_weight * ((1 - smoothing) * t + smoothing / n), where a label's t is one-hot."""
    n = logits.shape[1]
    if target.dtype.kind == "f":
        mass = (1 - smoothing) * target + smoothing / n
    else:
        mass = np.full_like(logits, smoothing / n)
        np.put_along_axis(mass, target, 1 - smoothing + smoothing / n, axis=1)
        mass *= target >= 0  # an ignored label, -1, has just marked the last class
    return mass if class_weight is None else mass * class_weight[:, None]


def _weigh(mass: Array, value: Array) -> Array:
    """mass * value, except that no mass gives 0 even on a masked logit's infinity."""
    return np.multiply(mass, value, out=np.zeros_like(value), where=mass != 0)


def _normalize(
    total: Array, counted: Array, loss_weight: float, divisor: int | None
) -> tuple[Array, Array]:
    count = counted if divisor is None else np.full_like(counted, divisor)
    scale = loss_weight / np.where(count == 0, 1, count)
    return total * scale, scale


def cross_entropy_backward(
    dloss: Array,
    logits: Array,
    target: Array,
    class_weight: Array | None,
    smoothing: float,
    statistics: tuple[Array, ...],
) -> Array:
    """dlogits = dloss * scale * (p * sum(mass) - mass), with p computed again from the logits.

    dloss: (). logits, dlogits: (outer, n, inner). The rest are as in the forward pass.
    """
    _, peak, log_total, total_mass, scale = statistics
    p = np.exp((logits - peak) - log_total)
    dlogits = _weigh(total_mass, p)
    dlogits -= _mass(logits, target, class_weight, smoothing)
    dlogits *= dloss * scale
    return dlogits
