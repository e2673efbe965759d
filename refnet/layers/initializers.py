"""Initial weights, with Caffe's names and defaults."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnet.layers import checks
from refnet.layers.checks import Shape

Initializer = str | float | Callable[[Shape, np.random.Generator], ArrayLike]
Seed = int | np.random.Generator | None

_NAMED: dict[str, Callable[[np.random.Generator, Shape, int], np.ndarray]] = {
    "xavier": lambda rng, shape, fan_in: rng.uniform(-1, 1, shape) * math.sqrt(3 / fan_in),
    "msra": lambda rng, shape, fan_in: rng.normal(0, math.sqrt(2 / fan_in), shape),
    "gaussian": lambda rng, shape, fan_in: rng.normal(0, 1, shape),
    "uniform": lambda rng, shape, fan_in: rng.uniform(0, 1, shape),
}


def generator(owner: object, seed: Seed) -> np.random.Generator:
    """A composite passes its generator on as the seed, and its children draw from it in turn."""
    if seed is not None and not isinstance(seed, np.random.Generator):
        checks.integer(owner, "seed", seed, least=0)
    return np.random.default_rng(seed)


def initialize(
    owner: object, name: str, how: Any, shape: Shape, fan_in: int, rng: np.random.Generator
) -> np.ndarray:
    if isinstance(how, str):
        values = _NAMED[checks.choice(owner, name, how, _NAMED)](rng, shape, fan_in)
    elif callable(how):
        values = np.asarray(how(shape, rng))
        if values.shape != shape:
            came = f"returned shape {values.shape}"
            raise ValueError(checks.complaint(owner, name, came, str(shape)))
    else:
        expected = "a name, a finite number or a function of (shape, rng)"
        values = np.full(shape, checks.number(owner, name, how, expected=expected))
    return values.astype(np.float32)
