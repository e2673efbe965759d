"""Looking up rows of a table."""

import numpy as np

from refnet.cpu.primitives import Array, row_sum

__all__ = ["embedding_backward", "embedding_forward"]


def embedding_forward(weight: Array, indices: Array) -> Array:
    """y[i] = weight[indices[i]].

    weight: (entries, cols). indices: (count,), int64 and in range. y: (count, cols).
    """
    return weight[indices]


def embedding_backward(dy: Array, weight: Array, indices: Array, padding_idx: int) -> Array:
    """dweight[entry] = the sum of dy over the positions that looked that entry up.

    This is a scatter-add. Sorting the indices turns it into a segmented sum, with a fixed order.
    The entry `padding_idx` gets zeros, and -1 stands for none.

    dy: (count, cols). weight, dweight: (entries, cols). indices: (count,).
    """
    positions = np.argsort(indices, kind="stable")
    entries, starts, counts = np.unique(indices[positions], return_index=True, return_counts=True)
    dweight = np.zeros_like(weight)
    for entry, start, stop in zip(entries, starts, starts + counts, strict=True):
        if entry != padding_idx:
            dweight[entry] = row_sum(dy[positions[start:stop]][None]).reshape(-1)
    return dweight
