"""What the optimisers' specs share: their sizes, their arrays, and the test for a known bug."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from refnet.core.checks import Shape
from refnet.testing.cases.request import CaseRequest
from refnet.testing.known_bugs import KnownBug, WrongResult
from refnet.testing.sizes import Size, SizeSpec

SIZES = SizeSpec(
    {"elements": Size(65_537, is_width=True)}, lambda case: {"elements": case.inputs[0].size}
)


def shapes(request: CaseRequest, *kinds: str) -> Iterator[tuple[str, Generator, Shape]]:
    """Each case's kind, generator and shape. An update is element-wise, so two sizes suffice."""
    for kind in ("random", *kinds):
        for n in dict.fromkeys(request.fit(elements=n)["elements"] for n in (5, 1000)):
            if request.wants(kind, n):
                request.check_fits(kind, n)
                yield kind, request.rng(kind, n), (n,)
    for shape in ((8, 16), (2, 3, 5)):
        yield "rank", request.rng("rank", shape), shape
    for sizes in request.sweep():
        request.check_fits("sizes", sizes["elements"])
        yield "sizes", request.rng("sizes", sizes), (sizes["elements"],)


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
