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
    if seed is not None and not isinstance(seed, np.random.Generator):
        checks.integer(owner, "seed", seed, least=0)
    return np.random.default_rng(seed)


def options_for_children(
    owner: object, weight_init: Initializer, bias_init: Initializer, seed: Seed
) -> dict[str, Any]:
    """A composite passes its generator on as the seed, and its children draw from it in turn."""
    return {
        "weight_init": _checked(owner, "weight_init", weight_init),
        "bias_init": _checked(owner, "bias_init", bias_init),
        "seed": generator(owner, seed),
    }


def _checked(owner: object, name: str, how: Any) -> Any:
    if isinstance(how, str):
        return checks.choice(owner, name, how, _NAMED)
    expected = "a name, a finite number or a function of (shape, rng)"
    return how if callable(how) else checks.number(owner, name, how, expected=expected)


def initialize(
    owner: object, name: str, how: Any, shape: Shape, fan_in: int, rng: np.random.Generator
) -> np.ndarray:
    how = _checked(owner, name, how)
    if isinstance(how, str):
        values = _NAMED[how](rng, shape, fan_in)
    elif callable(how):
        values = np.asarray(how(shape, rng))
        if values.shape != shape:
            came = f"returned shape {values.shape}"
            raise ValueError(checks.complaint(owner, name, came, str(shape)))
    else:
        values = np.full(shape, how)
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise ValueError(checks.complaint(owner, name, "gives NaN or overflows", "float32 values"))
    return values.astype(np.float32)
