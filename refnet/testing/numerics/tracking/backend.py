"""The third back end: `refnet.cpu` on tracked arrays, rounded wherever a layer stores one."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import refnet.testing.numerics.tracking.functions  # noqa: F401 (it fills the table of known functions)
from refnet._util.dtypes import is_float_type
from refnet.core.backends import CPU, CpuBackend, Function, Tensor
from refnet.cpu.attention import attention_backward
from refnet.cpu.conv2d import conv2d_forward
from refnet.cpu.elu import elu_backward
from refnet.cpu.linear import linear_forward
from refnet.cpu.lstm import lstm_backward
from refnet.cpu.sigmoid import sigmoid_backward
from refnet.cpu.tanh import tanh_backward
from refnet.testing.numerics.precision import unit_roundoff
from refnet.testing.numerics.tracking.array import Tracked, stored
from refnet.testing.numerics.tracking.overrides import (
    attention_backward_from_stored_output,
    starting_from_the_bias,
)
from refnet.testing.numerics.tracking.pooling import POOLING
from refnet.testing.numerics.tracking.rules import Tracker

# Most libraries take these slopes from the stored output, as y * (1 - y) does.
FROM_STORED_OUTPUT = {sigmoid_backward, tanh_backward, elu_backward, lstm_backward}
OVERRIDES: dict[Function, Function] = {
    **POOLING,
    linear_forward: partial(starting_from_the_bias, linear_forward),
    conv2d_forward: partial(starting_from_the_bias, conv2d_forward),
    attention_backward: attention_backward_from_stored_output,
}


class TrackingBackend(CpuBackend):
    array_types: Any = (Tracked, *CpuBackend.array_types)

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.steps = 0  # results stored so far

    def adopt(self, value: Any) -> Tensor | None:
        return value if isinstance(value, Tracked) else None

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        if not is_float_type(np.dtype(dtype)):
            return CPU.asarray(array, dtype)
        if isinstance(array, Tracked):
            return array
        exact = Tracked(self.tracker, CPU.asarray(array, np.float64))
        precision = self.tracker.precision
        return stored(exact, max(precision.storage, precision.compute, key=unit_roundoff))

    def _in_compute_type(self, function: Function, args: Any, options: Any) -> Any:
        self.tracker.from_stored_output = function in FROM_STORED_OUTPUT
        return super()._in_compute_type(OVERRIDES.get(function, function), args, options)

    def _stored(self, value: Any, storage: np.dtype | None) -> Any:
        if not isinstance(value, Tracked):
            return value
        self.steps += 1
        precision = self.tracker.precision
        return value if precision.storage == precision.compute else stored(value, precision.storage)


class PerturbingBackend(TrackingBackend):
    """Moves each stored result up or down by its error, and from there on takes it as exact.

    The perturbations go through the later layers as real errors do, cancelling where those would.
    """

    def __init__(self, tracker: Tracker, seed: int, direction: int) -> None:
        super().__init__(tracker)
        self._rng, self._signs = np.random.default_rng(seed), [direction, -direction]

    def _stored(self, value: Any, storage: np.dtype | None) -> Any:
        value = super()._stored(value, storage)
        if not isinstance(value, Tracked):
            return value
        perturbation = value.error * self._rng.choice(self._signs, value.shape)
        return Tracked(self.tracker, value.value + perturbation)
