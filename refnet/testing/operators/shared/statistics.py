"""What kernels save for their backward pass, and may return beside the output."""

from collections.abc import Callable
from typing import Any

import numpy as np


def log_sum_exp(x: Any, axis: int) -> Any:
    """The statistic "lse". It is -inf for a row that is all -inf."""
    x_max = np.max(x, axis, keepdims=True)
    x_max = np.where(np.isinf(x_max), 0, x_max)
    return np.squeeze(x_max + np.log(np.sum(np.exp(x - x_max), axis, keepdims=True)), axis)


def lse_of_the_logits(layer: Any, cache: Any, logits: Any, *target: Any) -> Any:
    return log_sum_exp(logits, layer.axis)


def one_for_each_row(field: str) -> Callable[..., Any]:
    """A norm's statistic, from this field of its cache."""

    def statistic(layer: Any, cache: Any, x: Any) -> Any:
        return getattr(cache, field).reshape(x.shape[: -len(layer.normalized_shape)])

    return statistic
