"""Joining vectors of one width along a new axis before the last, and taking them apart again."""

from collections.abc import Sequence

from refnet.layers.backends import Backend, Tensor


def stack(backend: Backend, vectors: Sequence[Tensor]) -> Tensor:
    """n arrays of shape (..., width) as one of shape (..., n, width)."""
    *leading, width = vectors[0].shape
    stacked = backend.concatenate(*(vector.reshape(-1, 1, width) for vector in vectors))
    return stacked.reshape(*leading, len(vectors), width)


def unstack(backend: Backend, stacked: Tensor) -> list[Tensor]:
    """The reverse of `stack`, and so its backward pass."""
    *leading, n, width = stacked.shape
    vectors = backend.split(stacked.reshape(-1, n, width), (1,) * n)
    return [vector.reshape(*leading, width) for vector in vectors]
