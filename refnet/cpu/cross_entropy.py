"""Softmax cross-entropy.

Labels, dense targets, class weights and label smoothing (Szegedy et al., 2016) all reduce to one
weighted target q. With p = softmax(logits), the loss at one position and its gradient are

    -sum(q * log(p))        and        p * sum(q) - q
"""

import numpy as np

from refnet._util.dtypes import is_float_type
from refnet.cpu.log_softmax import log_sum_exp
from refnet.cpu.primitives import Array, row_max, row_sum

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
    x_max = row_max(logits)
    shifted = logits - x_max
    lse = log_sum_exp(shifted)
    nll = np.subtract(lse, shifted, out=shifted)  # the negative log-likelihood, -log(p)
    q = _weighted_target(logits, target, class_weight, smoothing)
    sum_q = row_sum(q)
    losses = row_sum(_multiply_no_nan(q, nll))

    counts = np.ones_like(losses)
    if divisor is None:
        counts = np.where(target < 0, 0, counts if class_weight is None else class_weight[target])
    loss, scale = _normalize(losses.sum(), counts.sum(), loss_weight, divisor)
    return loss, (losses, x_max, lse, sum_q, scale)


def _weighted_target(
    logits: Array, target: Array, class_weight: Array | None, smoothing: float
) -> Array:
    """q = class_weight * ((1 - smoothing) * t + smoothing / n), with t one-hot for a label."""
    n = logits.shape[1]
    if is_float_type(target.dtype):
        q = (1 - smoothing) * target + smoothing / n
    else:
        q = np.full_like(logits, smoothing / n)
        np.put_along_axis(q, target, 1 - smoothing + smoothing / n, axis=1)
        q *= target >= 0  # An ignored label, -1, has indexed the last class, so clear its row.
    return q if class_weight is None else q * class_weight[:, None]


def _multiply_no_nan(q: Array, value: Array) -> Array:
    """q * value, but 0 wherever q is 0, even if a masked logit has made `value` infinite."""
    return np.multiply(q, value, out=np.zeros_like(value), where=q != 0)


def _normalize(
    loss_sum: Array, label_count: Array, loss_weight: float, divisor: int | None
) -> tuple[Array, Array]:
    count = label_count if divisor is None else np.full_like(label_count, divisor)
    scale = loss_weight / np.where(count == 0, 1, count)
    return loss_sum * scale, scale


def cross_entropy_backward(
    dloss: Array,
    logits: Array,
    target: Array,
    class_weight: Array | None,
    smoothing: float,
    statistics: tuple[Array, ...],
) -> Array:
    """dlogits = dloss * scale * (p * sum(q) - q), with p recomputed from the logits.

    dloss: (). logits, dlogits: (outer, n, inner). The rest are as in the forward pass.
    """
    _, x_max, lse, sum_q, scale = statistics
    p = np.exp((logits - x_max) - lse)
    dlogits = _multiply_no_nan(sum_q, p)
    dlogits -= _weighted_target(logits, target, class_weight, smoothing)
    dlogits *= dloss * scale
    return dlogits
