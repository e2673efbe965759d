"""Looking up rows of a table."""

import numpy as np

from refnet.cpu.runtime import Array, row_sum

__all__ = ["embedding_backward", "embedding_forward"]


def embedding_forward(weight: Array, indices: Array) -> Array:
    """y[i] = weight[indices[i]].

    weight: (entries, cols). indices: (count,), int64 and in range. y: (count, cols).
    """
    return weight[indices]


def embedding_backward(dy: Array, weight: Array, indices: Array) -> Array:
    """dweight[entry] = the sum of dy over the positions that looked that entry up.

    Sorting the indices brings those positions together, so that each sum has a fixed order.

    dy: (count, cols). weight, dweight: (entries, cols). indices: (count,).
    """
    positions = np.argsort(indices, kind="stable")
    entries, starts, counts = np.unique(indices[positions], return_index=True, return_counts=True)
    dweight = np.zeros_like(weight)
    for entry, start, stop in zip(entries, starts, starts + counts, strict=True):
        dweight[entry] = row_sum(dy[positions[start:stop]][None]).reshape(-1)
    return dweight
