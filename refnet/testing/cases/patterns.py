"""Rows of hard values: for each kind, a pattern of any width and examples to check by hand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import inf, nan
from numpy.random import Generator

# Tiles are powers of two, and faults hide on either side of them.
AROUND_TILES = [2**bits + step for bits in range(2, 14) for step in (-1, 0, 1)]
# If there is not the time for all the widths of a pattern, it is tried at the first of them.
SOME_WIDTHS = [3, 33, 257, 1025, 128, 4099, 8]
LONG_WIDTHS = [*SOME_WIDTHS, 8193, 16_385, 32_769, 65_537]
FEW_WIDTHS = [3, 33, 128, 1025]

MANY_ROWS = 66_000  # more than a 16-bit index can count
LONG = 70_001  # more than the largest float16
# exp(300) overflows float32, which is the point, while a float64 reference can hold exp(600).
LARGE = 300

# Means so large that E[x²] − E[x]² cancels badly, though the type still tells integers apart.
LARGE_MEANS = {"bfloat16": 128, "float16": 1024, "float32": 30_000, "float64": 1e9}
# Logits so large that adding log(sum) to their maximum rounds it away.
OFFSETS = {"bfloat16": 2e7, "float16": 6e4, "float32": 2e7, "float64": 2e7}


class Pattern(NamedTuple):
    widths: Sequence[int]
    # function(rng, width, the dtype's name) gives the rows.
    rows: Callable[[Generator, int, str], np.ndarray]
    examples: Sequence[Sequence[float]] = ()

    def count(self, n: int) -> int:
        """How many rows it has at this width."""
        return len(self.rows(np.random.default_rng(0), min(n, LONG + 1), "float32"))


def ordinary(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Normally distributed rows of several scales."""
    return rng.normal(size=shape) * rng.choice([0.5, 1, 3], (*shape[:-1], 1) if shape else ())


def _one_hot(rng: Generator, n: int, dtype: str) -> np.ndarray:
    return 64.0 * (np.arange(n) == np.array([[0], [n - 1]]))


def _spikes(rng: Generator, n: int, dtype: str) -> np.ndarray:
    """A maximum that skips a column shows only if exp of that column then overflows."""
    columns = np.arange(n) if n <= 257 else [column for column in AROUND_TILES if column < n]
    columns = columns[-9:] if n > LONG else columns
    is_spike = np.arange(n) == np.reshape(columns, (-1, 1))
    return 100.0 * is_spike + rng.normal(size=is_spike.shape)


def _large_mean(rng: Generator, n: int, dtype: str) -> np.ndarray:
    steps = rng.integers(0, 4, (2, n))
    steps[0, :3] = [0, 1, 3][:n]
    # In a wide row, rounding the larger mean may leave no digit of a norm's result to judge.
    means = LARGE_MEANS.get(dtype, 8) / np.array([[1], [1 if n <= 128 else 32]])
    return means + steps


def _wide_range(rng: Generator, n: int, dtype: str) -> np.ndarray:
    falling = -rng.uniform(0, 200, (2, n))
    return np.stack([falling[0], np.sort(falling[1]), LARGE / 200 * falling[0]])


def _rising(rng: Generator, n: int, dtype: str) -> np.ndarray:
    """A running maximum moves in every tile: by a little, by a lot, and only at the very end."""
    ramp = np.linspace(0, 1, n)
    return np.stack([8 * ramp, LARGE * ramp, 100 * (ramp > 0.95)]) + rng.normal(size=(3, n))


def _masked(rng: Generator, n: int, dtype: str) -> np.ndarray:
    column = np.arange(n)
    masks = [column < n // 2, column < n - 1, column > 0, column % 2 == 0]
    return np.where(masks, -inf, rng.normal(size=(4, n)))


def _with_nan(rng: Generator, n: int, dtype: str) -> np.ndarray:
    """The largest number is where another row has NaN, so the two often meet in one thread."""
    row, places = rng.normal(size=n), np.array([n - 1, n // 2, 0])
    row[places] = 5, 6, 7
    return np.where(np.arange(n) == places[::-1, None], nan, row)


def _about(*centers: float) -> Callable[[Generator, int, str], np.ndarray]:
    return lambda rng, n, _: np.array(centers)[:, None] + rng.normal(size=(len(centers), n))


def _offset(rng: Generator, n: int, dtype: str) -> np.ndarray:
    return OFFSETS.get(dtype, LARGE) * np.array([[-1], [1]]) + rng.normal(size=(2, n))


def _either_sign(sizes: np.ndarray) -> np.ndarray:
    return np.stack([-sizes, sizes])


PATTERNS = {
    "one-hot": Pattern(LONG_WIDTHS, _one_hot),
    "spike": Pattern([33, 257, 2049, 8193], _spikes),
    "integers": Pattern(
        [1000, 8193, 32_769, 65_537], lambda rng, n, _: rng.choice([-1, 1, 2, 3], (2, n))
    ),
    "constant": Pattern(SOME_WIDTHS, lambda rng, n, _: np.tile([[0.1], [0], [-7]], n)),
    "padding": Pattern(SOME_WIDTHS, _about(10, -9), [[9, 10, 11], [-9, -9, -9]]),
    "large-mean": Pattern(SOME_WIDTHS, _large_mean),
    "tiny": Pattern(
        SOME_WIDTHS, lambda rng, n, _: rng.normal(size=(2, n)) * [[1e-3], [1e-4]], [[-1e-3, 1e-3]]
    ),
    "overflow": Pattern(SOME_WIDTHS, _about(120, LARGE), [[89, 0], [120, -120]]),
    "negative": Pattern(SOME_WIDTHS, _about(-120, -LARGE), [[-500, -501]]),
    "positive": Pattern(SOME_WIDTHS, _about(120, LARGE), [[500, 501]]),
    "offset": Pattern(SOME_WIDTHS, _offset),
    "wide-range": Pattern(SOME_WIDTHS, _wide_range, [[0, -88], [0, -100, -200]]),
    "rising": Pattern([33, 257, 1025, 8193], _rising),
    "masked": Pattern([*SOME_WIDTHS, 65_537], _masked, [[-inf, -inf, 0, 1]]),
    "masked-row": Pattern(FEW_WIDTHS, _about(-inf, 0)),
    "nan": Pattern(FEW_WIDTHS, _with_nan),
    "ties": Pattern(
        SOME_WIDTHS, lambda rng, n, _: rng.choice([-1, 2], (2, n)), [[2, 2, 1], [1, 1, 2]]
    ),
    "kink": Pattern(FEW_WIDTHS, lambda rng, n, _: rng.choice([0, -0.0, 1, -1], (2, n)), [[0, 1]]),
    "tails": Pattern(
        FEW_WIDTHS, lambda rng, n, _: _either_sign(np.geomspace(1e-4, 80, n)), [[-18, 18]]
    ),
    "large-sum": Pattern(
        FEW_WIDTHS, lambda rng, n, _: rng.uniform(3e4, 6e4, (2, n)), [[60_000, 50_000]]
    ),
    "long-sum": Pattern([4099, LONG], lambda rng, n, _: np.ones((1, n))),
}
