"""An array on a tape. What is done to it is recorded there."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refnet.core import operations
from refnet.core.backends import Tensor
from refnet.core.checks import Shape


class Recorder(Protocol):
    """The tape that a variable is on, as far as the variable and its holder use it."""

    def constant(self, value: Any) -> "Variable": ...

    def concatenate(self, parts: Sequence["Variable"], axis: int = 0) -> "Variable": ...

    def _apply(self, operation: operations.Operation, *inputs: "Variable") -> Any: ...

    def _call(self, child: Any, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any: ...

    def _check_on_tape(self, user: str, values: Iterable[Any]) -> None: ...


class Node:
    """Stands for an array in the recorded steps, without keeping its memory alive."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Variable:
    """An array on a tape. Its methods are NumPy's, and `+`, `-` and `*` broadcast as NumPy's do.

    `value` is the array itself. No gradient flows through what is computed from that.
    """

    __array_ufunc__ = None  # NumPy would compute off the tape, and the gradient would be lost

    def __init__(self, tape: Recorder, value: Tensor, is_constant: bool = False) -> None:
        self.tape, self.value, self.is_constant = tape, value, is_constant
        self.shape, self.dtype, self.ndim = value.shape, value.dtype, len(value.shape)
        self.node = Node(self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError(
            "it is a variable on a tape: call a child as child(x), with x by position, and not as "
            "child.forward(x). For the array without its gradient, use x.value"
        )

    def __repr__(self) -> str:
        return f"Variable({self.value!r})"

    def __add__(self, other: "Variable | float") -> "Variable":
        return self._combined(operations.Add(), other)

    def __mul__(self, other: "Variable | float") -> "Variable":
        if isinstance(other, numbers.Real):
            return self.tape._apply(operations.Scale(float(other)), self)
        return self._combined(operations.Multiply(), other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Variable":
        return self * -1

    def __sub__(self, other: "Variable | float") -> "Variable":
        return self + -other

    def __rsub__(self, other: float) -> "Variable":
        return -self + other

    def _combined(self, operation: operations.Operation, other: Any) -> "Variable":
        other = self.tape.constant(other) if isinstance(other, numbers.Real) else other
        self.tape._check_on_tape(type(operation).__name__, [other])
        if self.shape == other.shape:
            return self.tape._apply(operation, self, other)
        shape = np.broadcast_shapes(self.shape, other.shape)
        return self.tape._apply(operation, self.broadcast_to(shape), other.broadcast_to(shape))

    def reshape(self, *shape: Any) -> "Variable":
        if self.is_constant:
            return self.tape.constant(self.value.reshape(*shape))
        return self.tape._apply(operations.Reshape(shape), self)

    def broadcast_to(self, shape: Shape) -> "Variable":
        """Copies along new first axes, and along axes of size 1."""
        if self.shape == tuple(shape):
            return self
        np.broadcast_to(np.empty(self.shape, []), shape)  # for NumPy's error, at no cost in memory
        if self.is_constant:
            return self.tape.constant(np.broadcast_to(np.asarray(self.value), shape))
        x = self.reshape(*[1] * (len(shape) - self.ndim), *self.shape)
        for axis, size in enumerate(shape):
            if x.shape[axis] != size:
                x = self.tape._apply(operations.Repeat(axis, size), x)
        return x

    def swapaxes(self, first: int, second: int) -> "Variable":
        low, high = sorted(normalize_axis_index(axis, self.ndim) for axis in (first, second))
        # The kernel swaps neighbours. So one axis moves up to its place, and the other back down.
        x = self
        for axis in (*range(low, high), *reversed(range(low, high - 1))):
            x = self.tape._apply(operations.SwapWithNext(axis), x)
        return x

    def sum(self, axis: int) -> "Variable":
        return self.tape._apply(operations.Sum(axis, factor=1.0), self)

    def mean(self, axis: int) -> "Variable":
        size = self.shape[normalize_axis_index(axis, self.ndim)]
        return self.tape._apply(operations.Sum(axis, 1 / size if size else np.nan), self)

    def split(self, sizes: Sequence[int], axis: int = 0) -> tuple["Variable", ...]:
        """Parts of these sizes along an axis, as torch.split gives them."""
        return self.tape._apply(operations.Split(tuple(sizes), axis), self)

    def unstack(self, axis: int = 0) -> tuple["Variable", ...]:
        """The slices along an axis, each without that axis."""
        axis = normalize_axis_index(axis, self.ndim)
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return tuple(part.reshape(shape) for part in self.split([1] * self.shape[axis], axis))

    def _with_new_axis(self, axis: int) -> "Variable":
        axis = normalize_axis_index(axis, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])
