"""Operators that move elements: joining, padding, gathering and scattering."""

import sys
from functools import partial
from typing import Any

import numpy as np
import torch

from refnet.testing.numerics.lowering.table import RULES, each, lowers
from refnet.testing.numerics.tracing.array import Traced
from refnet.testing.numerics.tracking.duck_array import UnknownFunction, plain

# Each element of the result is an element of the first argument, or 0.
REARRANGEMENTS = {"repeat", "take", "masked_select", "diag_embed", "im2col", "channel_shuffle"}
REARRANGEMENTS |= {"pixel_shuffle", "pixel_unshuffle"}
REARRANGEMENTS |= {
    f"{name}{n}d"
    for name in ("reflection_pad", "replication_pad", "upsample_nearest", "_upsample_nearest_exact")
    for n in (1, 2, 3)
}


def rearranged(op: Any, x: Traced, args: Any, options: dict[str, Any]) -> Traced:
    """The operator itself can move the values, their errors and their positions alike."""
    args = each(torch.clone, args, torch.Tensor)  # which the backward pass needs unchanged

    def move(array: np.ndarray) -> np.ndarray:
        moved = op(torch.from_numpy(np.array(array, np.float64)), *args, **options)
        return moved.numpy().astype(array.dtype, copy=False)

    return x.moved(move)


def sliced(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """A view needs no rule, but NumPy should see a slice's bounds, which may be a window's."""
    end = None if end == sys.maxsize else end
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


RULES |= {"tril": np.tril, "triu": np.triu, "stack": np.stack, "flip": np.flip}
RULES |= {
    "clone": lambda x: x,
    "_to_copy": lambda x: x,  # the result is cast to the type of PyTorch's
    "copy_": lambda x, source: source,
    "fill": lambda x, value: value,
    "roll": lambda x, shifts, dims: np.roll(x, shifts, dims or None),
    "index_select": lambda x, dim, index: np.take(x, np.ravel(index), dim),
    "index": lambda x, indices: x[_index(indices)],
    "_unsafe_index": lambda x, indices: x[_index(indices)],
}


@lowers("cat")
def _concatenate(parts: list[Any], dim: int) -> Any:
    """An empty vector may be joined to a tensor of any shape."""
    return np.concatenate([part for part in parts if part.shape != (0,)] or parts, dim)


@lowers("constant_pad_nd")
def _pad(x: Any, pad: list[int], value: float) -> Any:
    """The widths start from the last axis, and a negative one crops."""
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    y = np.pad(x, [(max(a, 0), max(b, 0)) for a, b in widths], constant_values=value)
    return y[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in widths)]


@lowers("embedding")
def _embedding(table: Any, index: Any, padding_idx: int, by_frequency: bool, sparse: bool) -> Any:
    if by_frequency:
        raise UnknownFunction("aten.embedding with scale_grad_by_freq")
    rows = np.take(table, index, 0)
    if padding_idx < 0:
        return rows
    without_gradient = Traced(rows.trace, rows.numbers, rows.is_constant)
    return np.where((plain(index) == padding_idx)[..., None], without_gradient, rows)


def _index(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _along(dim: int, index: Any) -> list[Any]:
    """`index` on one axis, and each element's own position on the others."""
    indices = list(np.indices(index.shape, sparse=True))
    indices[dim] = index
    return indices


def _corner(x: Any, shape: Any) -> Any:
    """The index of a gather or a scatter may be smaller than the data."""
    return x if np.ndim(x) == 0 or x.shape == tuple(shape) else x[tuple(map(slice, shape))]


@lowers("gather")
def _gather(x: Any, dim: int, index: Any, sparse_grad: bool) -> Any:
    shape = list(index.shape)
    shape[dim] = x.shape[dim]
    return np.take_along_axis(_corner(x, shape), index, dim)


@lowers("index_put", "_unsafe_index_put")
def _put(x: Any, indices: list[Any], values: Any, accumulate: bool) -> Any:
    y = np.copy(x)
    if accumulate:
        np.add.at(y, _index(indices), values)
    else:
        y[_index(indices)] = values
    return y


@lowers("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    mask = np.broadcast_to(mask, x.shape)
    return _put(x, [mask], np.ravel(source)[: np.count_nonzero(mask)], accumulate=False)


@lowers("scatter")
def _scatter(x: Any, dim: int, index: Any, source: Any, reduce: str | None = None) -> Any:
    if reduce == "multiply":
        raise UnknownFunction("aten.scatter with reduce='multiply'")
    return _put(x, _along(dim, index), _corner(source, index.shape), reduce == "add")


RULES["scatter_add"] = partial(_scatter, reduce="add")


@lowers("scatter_reduce")
def _scatter_reduce(x: Any, dim: int, index: Any, source: Any, how: str, include_self: bool) -> Any:
    if how in ("amax", "amin"):
        return _scatter_extreme(x, dim, index, source, how, include_self)
    if how not in ("sum", "mean"):
        raise UnknownFunction(f"aten.scatter_reduce with reduce={how!r}")
    counts = _scatter(np.zeros(x.shape, int), dim, plain(index), 1, "add")
    total = _scatter(x if include_self else np.where(counts > 0, 0, x), dim, index, source, "add")
    return total if how == "sum" else total / np.maximum(counts + include_self, 1)


def _scatter_extreme(
    x: Any, dim: int, index: Any, source: Any, how: str, include_self: bool
) -> Any:
    """The mean of the values that win at each place, so that ties share the gradient equally."""
    places, source = _index(_along(dim, plain(index))), _corner(source, index.shape)
    is_reached = _scatter(np.zeros(x.shape, int), dim, plain(index), 1, "add") > 0
    takes_part = ~plain(is_reached) | include_self
    extreme, worst = (np.maximum, -np.inf) if how == "amax" else (np.minimum, np.inf)
    best = np.where(takes_part, plain(x), worst)
    extreme.at(best, places, plain(source))

    stays, wins = takes_part & (plain(x) == best), plain(source) == best[places]
    total = _scatter(np.where(stays, x, 0), dim, index, np.where(wins, source, 0), "add")
    return total / _scatter(stays.astype(int), dim, plain(index), wins.astype(int), "add")


@lowers("index_add")
def _index_add(x: Any, dim: int, index: Any, source: Any, alpha: float) -> Any:
    return _put(x, [None] * (dim % x.ndim) + [index], source * alpha, accumulate=True)
