"""The third back end: `refnet.cpu` on tracked arrays, rounded wherever a layer stores one."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import refnet.testing.tracking.functions  # noqa: F401 (it fills the table of known functions)
from refnet.layers.backends import CPU, CpuBackend, Function, Tensor
from refnet.testing.precision import unit_roundoff
from refnet.testing.tracking.array import Tracked, stored
from refnet.testing.tracking.rules import Tracker
from refnet.testing.tracking.stand_ins import with_stand_ins

# Most libraries take these slopes from the stored output, as y * (1 - y) does.
FROM_STORED_OUTPUT = {"sigmoid_backward", "tanh_backward", "elu_backward", "lstm_backward"}


class TrackingBackend(CpuBackend):
    array_types: Any = (Tracked, *CpuBackend.array_types)

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.steps = 0  # results stored so far

    def adopt(self, value: Any) -> Tensor | None:
        return value if isinstance(value, Tracked) else None

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        if np.dtype(dtype).kind != "f":
            return CPU.asarray(array, dtype)
        if isinstance(array, Tracked):
            return array
        exact = Tracked(self._tracker, CPU.asarray(array, np.float64))
        precision = self._tracker.precision
        return stored(exact, max(precision.storage, precision.compute, key=unit_roundoff))

    def to_labels(self, *args: Any) -> None:
        """None sends labels to the host's check, which is where they already are."""

    def _wrap(self, function: Function) -> Function:
        tracking = super()._wrap(with_stand_ins(function))

        def call(*args: Any, **options: Any) -> Any:
            self._tracker.from_stored_output = function.__name__ in FROM_STORED_OUTPUT
            return tracking(*args, **options)

        return call

    def _narrow(self, value: Any, storage: np.dtype) -> Any:
        if not isinstance(value, Tracked):
            return value
        self.steps += 1
        precision = self._tracker.precision
        return value if precision.storage == precision.compute else stored(value, precision.storage)


class NudgingBackend(TrackingBackend):
    """Moves each stored result up or down by its error, and from there on takes it as exact.

    The nudges go through the later layers as real errors do, cancelling where those would.
    """

    def __init__(self, tracker: Tracker, seed: int, direction: int) -> None:
        super().__init__(tracker)
        self._rng, self._signs = np.random.default_rng(seed), [direction, -direction]

    def _narrow(self, value: Any, storage: np.dtype) -> Any:
        value = super()._narrow(value, storage)
        if not isinstance(value, Tracked):
            return value
        nudge = value.error * self._rng.choice(self._signs, value.shape)
        return Tracked(self._tracker, value.value + nudge)
