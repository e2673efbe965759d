"""Central differences of sum(dy * y): for single elements, and along random directions."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

STEP = 1e-6
RTOL = 1e-6
EPS = np.finfo(float).eps

GROUPS = 16  # into which a tensor is first divided
MOST_SPLITS = 150
MOST_SUSPECTS = 4


class Slopes(NamedTuple):
    """Central differences, and three reasons for which the true slopes may be elsewhere."""

    values: np.ndarray
    rounding: np.ndarray
    truncation: np.ndarray  # the step is not infinitely small
    kink: np.ndarray  # where the one-sided slopes differ, anything between is a subgradient

    @property
    def allowed(self) -> np.ndarray:
        return (
            RTOL * (np.abs(self.values) + self.kink) + self.rounding + self.truncation + self.kink
        )


class Differences:
    """`evaluate()` gives the flat output, and reads the arrays that are moved here."""

    def __init__(
        self, evaluate: Callable[[], np.ndarray], dy: np.ndarray, y_error: np.ndarray
    ) -> None:
        self._evaluate, self._y, self._dy = evaluate, evaluate(), dy
        self._rounding = np.where(dy == 0, 0, np.abs(dy) * y_error)

    def of_elements(self, x: np.ndarray, indices: np.ndarray) -> Slopes:
        """The slope for each of these flat indices."""
        found = []
        for index in indices[:, None]:
            (step,) = steps = _steps(x, index, 1)
            found.append(np.array(self._along(x, index, steps)) / step)
        slopes = Slopes(*np.reshape(found, (-1, 4)).T)
        # The effect of rounding the inputs themselves covers arithmetic that `y_error` missed.
        granularity = np.abs(x.reshape(-1)[indices] * slopes.values).sum() * EPS / STEP
        return slopes._replace(rounding=slopes.rounding + granularity)

    def suspects(self, x: np.ndarray, indices: np.ndarray, gradient: np.ndarray) -> list[int]:
        """Some of the flat indices at which `gradient` seems wrong, found by group testing.

        A directional derivative tests all the elements of a group at once. A group that fails is
        halved, the worst first, until single elements are left.
        """
        rng, order = np.random.default_rng(0), count()
        failing: list[tuple[float, int, np.ndarray]] = []

        def test(group: np.ndarray) -> None:
            direction = rng.uniform(0.5, 1, len(group)) * rng.choice([-1, 1], len(group))
            steps = _steps(x, group, direction)
            change, terms = self._along(x, group, steps), gradient[group] * steps
            granularity = EPS * np.abs(x.reshape(-1)[group] * gradient[group]).sum()
            allowed = change.allowed + RTOL * np.linalg.norm(terms) + granularity
            if not (error := abs(terms.sum() - change.values)) <= allowed:
                badness = np.nan_to_num(error / allowed, nan=np.inf)
                heapq.heappush(failing, (-badness, -next(order), group))

        found: list[int] = []
        with np.errstate(all="ignore"):
            for group in np.array_split(indices, min(GROUPS, len(indices))):
                test(group)
            for _ in range(MOST_SPLITS):
                if not failing or len(found) == MOST_SUSPECTS:
                    break
                if len(group := heapq.heappop(failing)[-1]) == 1:
                    found.append(int(group[0]))
                else:
                    for half in np.array_split(group, 2):
                        test(half)
        return found

    def _along(self, x: np.ndarray, indices: np.ndarray, steps: np.ndarray) -> Slopes:
        """The change of sum(dy * y) when the elements at these indices move by these steps."""
        original = x.flat[indices]

        def one_sided(multiple: int) -> tuple[float, float]:
            x.flat[indices] = original + multiple * steps
            try:
                moved = self._evaluate()
            finally:
                x.flat[indices] = original
            # An output that did not change adds no rounding error. One may have had a change too
            # small to show, and the largest rounding error is added for that.
            changed = moved != self._y
            change = np.sum((moved[changed] - self._y[changed]) * self._dy[changed])
            rounding = self._rounding[changed].sum() + self._rounding.max(initial=0)
            return change / multiple, rounding

        (right, left, far_right, far_left), errors = np.transpose(
            [one_sided(m) for m in (1, -1, 2, -2)]
        )
        central = (right + left) / 2
        return Slopes(
            central,
            rounding=errors[0] + errors[1],
            truncation=np.abs(central - (far_right + far_left) / 2),
            kink=np.abs(right - left) / 2,
        )


def _steps(x: np.ndarray, indices: np.ndarray, direction: np.ndarray | int) -> np.ndarray:
    """The steps as they are after rounding, which is what the output responds to."""
    values = x.flat[indices]
    wanted = direction * np.maximum(STEP, 1e-9 * np.abs(values))
    return (values + wanted) - values
