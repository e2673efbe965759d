"""The primitive NumPy functions on a Traced array, beside the element-wise ufuncs."""

from functools import partial
from typing import Any

import numpy as np

from refnet.testing.numerics.tracing import costs, derivatives
from refnet.testing.numerics.tracing.array import (
    PRIMITIVES,
    SCATTER_WORK,
    Traced,
    afford_broadcast,
    as_floats,
    decomposed,
    have_slots,
    numbers_of,
    result_of,
    slots_of,
    traced_among,
)
from refnet.testing.numerics.tracing.searches import SEARCHES
from refnet.testing.numerics.tracking.decompositions import DECOMPOSITIONS
from refnet.testing.numerics.tracking.duck_array import (
    EXTREMES,
    INSPECTIONS,
    JOINS,
    LIKES,
    MOVES,
    axes_of,
    dtype_of,
    plain,
    rules_of,
)

PRODUCT_SPEED = 100  # multiply-adds of a matrix product, in the time of one element elsewhere
INTEGER_PRODUCT_SPEED = 25  # the formula also runs on NumPy's own integers, which have no BLAS

# A rule is called with the NumPy function, and then with NumPy's own arguments.
_implements = rules_of(PRIMITIVES)
_implements(*DECOMPOSITIONS)(decomposed)


def _operands(*arrays: Any) -> list[Any]:
    """Integers stay integers, unless they meet a float."""
    if any(dtype_of(x).kind == "f" for x in arrays):
        return as_floats(*arrays)
    return [np.asarray(plain(x)) for x in arrays]


def _bare(options: dict[str, Any]) -> dict[str, Any]:
    return {name: plain(value) for name, value in options.items()}


@_implements(*INSPECTIONS)
def _inspect(function: Any, *args: Any, **options: Any) -> Any:
    # Integers and truth values are exact, and their order is meant, as in the first True of a mask.
    if function in SEARCHES and any(x.dtype.kind == "f" for x in traced_among(*args)):
        first = traced_among(*args)[0]
        if first.trace.chooser and first.size:
            return SEARCHES[function](first.trace.chooser, *args, **options)
    if function not in (np.shape, np.ndim, np.size, np.result_type):
        for x in traced_among(*args):
            x.trace.spend(x.size * (SCATTER_WORK if function is np.argsort else 1))
    return function(*plain(args), **_bare(options))


@_implements(*MOVES)
def _move(function: Any, x: Any, *args: Any, **options: Any) -> Any:
    if function in (np.take, np.take_along_axis):
        traced_among(x, *args, *options.values())[0].trace.note_gather()
    args, options = plain(args), _bare(options)
    if not isinstance(x, Traced):
        return function(x, *args, **options)
    if x.trace.budget is not None and function in costs.RESULT_SIZES:
        x.trace.afford(costs.RESULT_SIZES[function](x.value, *args, **options))
    for offset in costs.offsets(function, (x, *args), options):
        x.trace.note_constant(offset, x.shape)
    return x.moved(lambda array: function(array, *args, **options))


@_implements(np.pad)
def _pad(function: Any, x: Traced, pad_width: Any, *args: Any, **options: Any) -> Any:
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    x.trace.afford(np.prod(widths.sum(1) + x.shape, dtype=float))
    return decomposed(function, x, pad_width, *args, **options)


@_implements(np.meshgrid)
def _grid(function: Any, *axes: Any, sparse: bool = False, **options: Any) -> tuple[Any, ...]:
    places = function(*(np.arange(np.size(x)) for x in axes), sparse=True, **options)
    lines = [np.reshape(x, place.shape) for x, place in zip(axes, places, strict=True)]
    shape = np.broadcast_shapes(*(place.shape for place in places))
    return tuple(line if sparse else np.broadcast_to(line, shape) for line in lines)


@_implements(*JOINS)
def _join(function: Any, parts: Any, *args: Any, **options: Any) -> Traced:
    parts = list(parts)
    shapes = [np.shape(part) for part in parts]
    starts = np.cumsum([0, *(np.size(part) for part in parts)])
    traced_among(*parts)[0].trace.afford(starts[-1])
    unjoined: list[Any] = []  # the gradient of all the parts' elements, once it is needed

    def gradient(i: int, g: Any) -> Any:
        if not unjoined:
            numbered = np.split(np.arange(starts[-1]), starts[1:-1])
            joined = function(list(map(np.reshape, numbered, shapes)), *args, **options)
            unjoined.append(np.ravel(g)[np.argsort(joined, axis=None, kind="stable")])
        return unjoined[0][starts[i] : starts[i + 1]].reshape(shapes[i])

    y = function(_operands(*parts), *args, **options)
    result = result_of(y, *((part, partial(gradient, i)) for i, part in enumerate(parts)))
    if have_slots(*parts):
        result.slots = function(list(map(slots_of, parts)), *args, **options)
    return result


@_implements(*LIKES)
def _like(function: Any, x: Traced, *args: Any, **options: Any) -> Traced:
    if function is np.empty_like:
        function = np.zeros_like
    x.trace.spend(np.prod(options.get("shape", x.shape), dtype=float))
    fill = args[0] if function is np.full_like and args else options.get("fill_value")
    y = Traced(x.trace, function(x.value, *plain(args), **_bare(options)), is_constant=True)
    if isinstance(fill, Traced):
        y[...] = fill
    return y


@_implements(np.where)
def _where(function: Any, mask: Any, *branches: Any) -> Any:
    if not branches:
        return np.nonzero(plain(mask))
    a, b = branches
    afford_broadcast(mask, a, b)
    chosen = numbers_of(mask) if np.asarray(plain(mask)).dtype == bool else plain(mask)
    if not any(dtype_of(x).kind == "f" for x in branches):
        return result_of(
            np.where(plain(mask), *plain(branches)), *((x, np.copy) for x in (mask, a, b))
        )
    shape_a, shape_b = np.shape(a), np.shape(b)
    return result_of(
        np.where(chosen, *as_floats(mask, a, b)[1:]),
        (mask, lambda g: None),
        (a, lambda g: derivatives.summed_to(shape_a, np.where(chosen, g, 0))),
        (b, lambda g: derivatives.summed_to(shape_b, np.where(chosen, 0, g))),
    )


@_implements(np.sum)
def _sum(function: Any, x: Traced, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    if (where := options.pop("where", None)) is not None:
        x = np.where(where, x, 0)  # type: ignore[assignment]
    axes, shape = axes_of(x, axis), x.shape
    kept = [1 if a in axes else n for a, n in enumerate(shape)]
    y = np.sum(_operands(x)[0], axes, **options)
    x.trace.longest_sum = max(x.trace.longest_sum, x.size // max(np.size(y), 1))
    x.trace.spend(x.size)
    return result_of(y, (x, lambda g: np.broadcast_to(np.reshape(g, kept), shape)))


@_implements(np.cumsum)
def _cumsum(function: Any, x: Any, axis: Any = None, dtype: Any = None) -> Traced:
    x, axis = (np.ravel(x), 0) if axis is None else (x, axis)
    x.trace.longest_sum = max(x.trace.longest_sum, x.shape[axis])
    y = np.cumsum(_operands(x)[0], axis)
    return result_of(y, (x, lambda g: np.flip(np.cumsum(np.flip(g, axis), axis), axis)))


@_implements(*EXTREMES)
def _extreme(
    function: Any, x: Traced, axis: Any = None, *, keepdims: bool = False, **options: Any
) -> Any:
    axes, (numbers,) = axes_of(x, axis), _operands(x)
    x.trace.spend(2 * x.size)
    y = function(numbers, axes, keepdims=True, **_bare(options))
    chooser = x.trace.chooser
    result = result_of(y, (x, lambda g: derivatives.of_extreme(g, y, numbers, axes, chooser)))
    result.after_a_maximum = True
    return result if keepdims else np.squeeze(result, axes)


@_implements(np.matmul)
def _product(function: Any, a: Any, b: Any) -> Traced:
    left, right = _operands(a, b)
    trace, terms, is_float = traced_among(a, b)[0].trace, np.shape(left)[-1], left.dtype.kind == "f"
    trace.longest_sum = max(trace.longest_sum, terms)
    each = 3 + terms / (PRODUCT_SPEED if is_float else INTEGER_PRODUCT_SPEED)
    trace.spend(3 * (left.size + right.size) + each * costs.product_size(left.shape, right.shape))
    y = left @ right if is_float else _integer_product(left, right)
    result = result_of(
        y,
        (a, lambda g: derivatives.of_product(0, g, left, right)),
        (b, lambda g: derivatives.of_product(1, g, left, right)),
    )
    result.after_a_maximum = False  # What follows attention, say, is no longer its logits.
    return result


def _integer_product(a: np.ndarray, b: np.ndarray) -> Any:
    """In float64, which is far quicker, if no sum can pass the whole numbers that it holds."""
    left, right = a.astype(np.float64), b.astype(np.float64)
    if np.abs(left).max(initial=0) * np.abs(right).max(initial=0) * a.shape[-1] >= 2**53:
        return a @ b
    return (left @ right).astype(np.int64).astype(np.result_type(a, b))


@_implements((np.add, "at"))
def _add_at(function: Any, x: Traced, index: Any, terms: Any) -> None:
    index, (y, addends), shape = plain(index), _operands(x, terms), np.shape(terms)
    x.trace.note_gather()
    x.trace.spend(2 * x.size + SCATTER_WORK * costs.indexed_size(plain(y), index))
    y = y.copy()
    np.add.at(y, index, addends)
    x._become(
        result_of(y, (x, lambda g: g), (terms, lambda g: derivatives.summed_to(shape, g[index])))
    )


@_implements(np.put_along_axis)
def _put(function: Any, x: Traced, indices: Any, values: Any, axis: int) -> None:
    index = list(np.indices(np.shape(indices), sparse=True))
    index[axis] = plain(indices)
    x[tuple(index)] = values
