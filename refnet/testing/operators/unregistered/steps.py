"""What the optimisers' specs share: their sizes, their arrays, and the test for a known bug."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from refnet.core.checks import Shape
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.known_bugs import KnownBug, WrongResult


def step_inputs(
    kinds: Callable[[CaseRequest], Iterable[str]],
    finish: Callable[[CaseRequest, CaseInputs], Iterable[CaseInputs]],
) -> Inputs:
    """`finish` makes all the arrays, in the shape of the one that has been drawn."""

    def extra(request: CaseRequest) -> Iterator[CaseInputs]:
        for kind in kinds(request):  # An update is element-wise, so two sizes suffice.
            yield from request.draw(kind, {"elements": 5}, {"elements": 1000})
        for shape in ((8, 16), (2, 3, 5)):
            for case in request.draw("rank", {"elements": math.prod(shape)}):
                if case.inputs[0].size == math.prod(shape):
                    yield case._replace(inputs=(case.inputs[0].reshape(shape),))

    return Inputs("elements", without=["strided"], extra=extra, finish=finish)


def weights(kind: str, rng: Generator, shape: Shape) -> np.ndarray:
    """Weights of many magnitudes: decay shows in large ones, and a 16-bit step in small ones."""
    weight = rng.normal(size=shape) * 10.0 ** rng.uniform(-4, 1, shape)
    if kind == "tiny":
        weight[::2] = 0  # Elsewhere an L2 penalty may drown the gradient.
    return weight


def gradients(kind: str, rng: Generator, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """A gradient, and the typical size of each of its elements."""
    # Tiny gradients lie on both sides of the usual eps. The squares of large ones overflow float16.
    low, high = {"tiny": (-10, -5), "overflow": (2, 2.4)}.get(kind, (-2, 0))
    scale = 10.0 ** rng.uniform(low, high, shape)
    grad = scale * rng.uniform(0.25, 4, shape) * rng.choice([-1, 1], shape)
    if kind == "zero-gradient":
        grad[...], scale[::2] = 0, 0  # Half of the elements have had no gradient before, either.
    if kind == "nan":
        grad[len(grad) // 2] = np.nan
    return grad, scale


def step_bug(hint: str, formula: Callable[..., dict[str, Any]]) -> KnownBug:
    """The bug in `formula(layer, *arguments)`, which gives each result by name."""

    def explains(failed: WrongResult) -> bool:
        return failed.matches(formula(failed.layer, *failed.arguments)[failed.name])

    return KnownBug(f"The result is that of {hint}", explains)
