"""Running a layer forward and backward, and naming what comes out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refnet.core.layer import Layer
from refnet.testing.numerics.precision import is_float
from refnet.testing.numerics.tensors import to_host

Results = dict[str, np.ndarray]

OUTPUT = "output"
FORWARD, BACKWARD = "forward", "backward"  # as the names of failures that no tensor has


def input_gradient(position: int) -> str:
    return f"d input {position}"


def param_gradient(name: str) -> str:
    return f"d {name}"


def is_gradient(name: str) -> bool:
    """Whether a comparison of this name is about the backward pass."""
    return name == BACKWARD or name.startswith("d ")


def earlier_tied_names(layer: Layer) -> list[str]:
    """`backward` gives a tied weight's gradient under its last name, and zeros under these."""
    return [name for names in layer._aliases() for name in names[:-1]]


def check_is_layer(caller: str, layer: Any) -> None:
    if not isinstance(layer, Layer):
        raise TypeError(f"{caller}: layer is {layer!r}; expected a refnet.Layer")


def named_outputs(y: Any) -> dict[str, Any]:
    """{"output": y} or, for a layer that returns a tuple, {"output 0": y[0], ...}."""
    if isinstance(y, tuple):
        return {f"{OUTPUT} {position}": part for position, part in enumerate(y)}
    return {OUTPUT: y}


def map_outputs(function: Callable[[Any], Any], y: Any) -> Any:
    return tuple(map(function, y)) if isinstance(y, tuple) else function(y)


def random_gradient(y: Any, rng: np.random.Generator | None = None) -> Any:
    """A dy of either sign with no element near 0, which would hide an error. Integers get None."""
    rng = rng or np.random.default_rng(0)

    def draw(y: np.ndarray) -> np.ndarray | None:
        if not is_float(y):
            return None
        return np.asarray(rng.uniform(0.5, 1.5, y.shape) * rng.choice([-1, 1], y.shape), y.dtype)

    return map_outputs(draw, map_outputs(np.asarray, y))


def rows_of(inputs: tuple[Any, ...], rows: slice) -> tuple[Any, ...]:
    """Some rows of the first input and of each that is as long. The others are shared by all."""
    length = next(x.shape[:1] for x in inputs if x is not None)
    return tuple(x[rows] if x is not None and x.shape[:1] == length else x for x in inputs)


def rows_are_independent(layer: Layer, inputs: tuple[Any, ...]) -> bool:
    """Whether each row of the output comes from that row of the inputs alone, found by trying."""
    rng, layer = np.random.default_rng(0), layer.astype(np.float64)
    # Random values, since rows that happen to be alike could hide that they mix.
    probe = tuple(
        rng.normal(size=x.shape) if is_float(x) else x for x in rows_of(inputs, slice(0, 5))
    )
    try:
        whole, *parts = (
            named_outputs(layer(*rows_of(probe, rows))).values()
            for rows in (slice(0, 5), slice(0, 2), slice(2, 5))
        )
        joined = map(np.concatenate, zip(*parts, strict=True))
        return all(
            np.shape(a) == b.shape and np.allclose(a, b) for a, b in zip(whole, joined, strict=True)
        )
    except ValueError:  # the layer needs all the rows, or gives a scalar
        return False


def both_passes(layer: Layer, inputs: tuple[Any, ...], dy: Any, **options: Any) -> Results:
    """The output and every gradient, on the host."""
    return finish_passes(layer, inputs, *layer.forward(*inputs, **options), dy)


def finish_passes(layer: Layer, inputs: tuple[Any, ...], y: Any, cache: Any, dy: Any) -> Results:
    y = map_outputs(_host_copy, y)
    results = named_outputs(y)
    if map_outputs(np.shape, y) != map_outputs(np.shape, dy):
        return results  # A backward pass would raise, and hide that the output's shape is wrong.
    gradients = gradients_of(layer, inputs, dy, cache)
    return results | {name: _host_copy(gradient) for name, gradient in gradients.items()}


def _host_copy(x: Any) -> np.ndarray:
    return np.array(to_host(x))


def gradients_of(layer: Layer, inputs: tuple[Any, ...], dy: Any, cache: Any) -> dict[str, Any]:
    dinputs, grads = layer.backward(dy, cache)
    # A None at the end is an input left out, which needs no entry.
    given = max((i + 1 for i, x in enumerate(inputs) if x is not None), default=0)
    if not isinstance(dinputs, tuple | list) or not given <= len(dinputs) <= len(inputs):
        raise TypeError(
            f"{type(layer).__name__}: backward must return a tuple with one entry for each of the "
            f"{len(inputs)} inputs (None for labels), and then a dict"
        )
    named = {input_gradient(i): dx for i, dx in enumerate(dinputs) if dx is not None}
    return named | {param_gradient(name): grad for name, grad in grads.items()}
