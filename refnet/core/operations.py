"""The steps that a tape records between the calls of layers, each with its backward pass.

An object serves one step, and keeps from its forward pass what its backward pass needs. An axis is
folded into the middle of `(outer, n, inner)`, which is the shape that the back ends take.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.lib.array_utils import normalize_axis_index

from refnet.core.backends import Backend, Tensor
from refnet.core.checks import Shape, fold
from refnet.cpu.arithmetic import add_broadcast, scale
from refnet.cpu.arrange import concatenate, split, swap_axes
from refnet.cpu.matmul import matmul
from refnet.cpu.reduction import reduction_forward

Gradients = tuple[Tensor, ...]  # one for each input


class Operation(Protocol):
    def forward(self, backend: Backend, /, *args: Any, **kwargs: Any) -> Any: ...

    def backward(self, backend: Backend, /, *args: Any, **kwargs: Any) -> Gradients: ...


@dataclass
class Add:
    def forward(self, backend: Backend, a: Tensor, b: Tensor) -> Tensor:
        return backend.add(a, b)

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        return dy, dy


@dataclass
class Multiply:
    def forward(self, backend: Backend, a: Tensor, b: Tensor) -> Tensor:
        self.a, self.b = a, b
        return backend.multiply(a, b)

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        return backend.multiply(dy, self.b), backend.multiply(dy, self.a)


@dataclass
class Scale:
    factor: float

    def forward(self, backend: Backend, x: Tensor) -> Tensor:
        return backend.run(scale, x, self.factor)

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        return (backend.run(scale, dy, self.factor),)


@dataclass
class MatMul:
    transpose_b: bool

    def forward(self, backend: Backend, a: Tensor, b: Tensor, bias: Tensor = None) -> Tensor:
        self._check(a, b, bias)
        self.a, self.b, self.has_bias = a, b, bias is not None
        return backend.run(matmul, a, b, bias, transpose_b=self.transpose_b)

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        da = backend.run(matmul, dy, self.b, transpose_b=not self.transpose_b)
        factors = (dy, self.a) if self.transpose_b else (self.a, dy)
        db = backend.run(matmul, *factors, transpose_a=True)
        if not self.has_bias:
            return da, db
        rows = dy.reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
        return da, db, Sum(axis=0, factor=1.0).forward(backend, rows)

    def _check(self, a: Tensor, b: Tensor, bias: Tensor) -> None:
        arrays = (a, b) if bias is None else (a, b, bias)
        if a.ndim == b.ndim in (2, 3) and len({array.dtype for array in arrays}) == 1:
            k, n = b.shape[-2:][:: -1 if self.transpose_b else 1]
            if (*a.shape[:-2], a.shape[-1]) == (*b.shape[:-2], k) and (
                bias is None or bias.shape == (n,)
            ):
                return
        got = " and ".join(f"{array.dtype} {array.shape}" for array in arrays)
        second = "(n, k)" if self.transpose_b else "(k, n)"
        expected = f"(m, k) and {second}, or batches of them, and a bias of (n,), in one dtype"
        raise ValueError(f"matmul: got {got}; expected {expected}")


@dataclass
class Reshape:
    shape: tuple[Any, ...]

    def forward(self, backend: Backend, x: Tensor) -> Tensor:
        self.input_shape = x.shape
        return x.reshape(*self.shape or [()])

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        return (dy.reshape(self.input_shape),)


@dataclass
class SwapWithNext:
    axis: int

    def forward(self, backend: Backend, x: Tensor) -> Tensor:
        before, (m, n, *after) = x.shape[: self.axis], x.shape[self.axis :]
        y = backend.run(swap_axes, x.reshape(math.prod(before), m, n, math.prod(after)))
        return y.reshape(*before, n, m, *after)

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        return (self.forward(backend, dy),)


# The remaining steps come in pairs, in which each is the other's backward pass.


@dataclass
class Sum:
    axis: int
    factor: float

    def forward(self, backend: Backend, x: Tensor) -> Tensor:
        self.axis = axis = normalize_axis_index(self.axis, x.ndim)
        self.input_shape = x.shape
        y = backend.run(reduction_forward, _folded(x, axis), "sum", self.factor)
        return y.reshape(_resized(x.shape, axis))

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        dy = dy.reshape(_resized(self.input_shape, self.axis, 1))
        dy = dy if self.factor == 1 else backend.run(scale, dy, self.factor)
        return (Repeat(self.axis, self.input_shape[self.axis]).forward(backend, dy),)


@dataclass
class Repeat:
    axis: int  # which has size 1
    copies: int

    def forward(self, backend: Backend, x: Tensor) -> Tensor:
        shape = _resized(x.shape, self.axis, self.copies)
        zeros = backend.zeros(fold(shape, self.axis, self.axis), x.dtype)
        return backend.run(add_broadcast, zeros, _folded(x, self.axis)).reshape(shape)

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        dx = Sum(self.axis, factor=1.0).forward(backend, dy)
        return (dx.reshape(_resized(dy.shape, self.axis, 1)),)


@dataclass
class Concatenate:
    axis: int

    def forward(self, backend: Backend, *parts: Tensor) -> Tensor:
        axis = normalize_axis_index(self.axis, parts[0].ndim)
        if len({(part.dtype, part.ndim, _resized(part.shape, axis)) for part in parts}) > 1:
            got = " and ".join(dict.fromkeys(f"{part.dtype} {part.shape}" for part in parts))
            raise ValueError(f"concatenate: got {got}; expected them to differ only on axis {axis}")
        self.sizes = tuple(part.shape[axis] for part in parts)
        y = backend.run(concatenate, *(_folded(part, axis) for part in parts))
        return y.reshape(_resized(parts[0].shape, axis, sum(self.sizes)))

    def backward(self, backend: Backend, dy: Tensor) -> Gradients:
        return Split(self.sizes, self.axis).forward(backend, dy)


@dataclass
class Split:
    sizes: tuple[int, ...]
    axis: int

    def forward(self, backend: Backend, x: Tensor) -> tuple[Tensor, ...]:
        axis = normalize_axis_index(self.axis, x.ndim)
        if sum(self.sizes) != x.shape[axis] or min(self.sizes, default=0) < 0:
            expected = f"sizes of 0 or more that add up to {x.shape[axis]}"
            raise ValueError(f"split: sizes is {self.sizes}; expected {expected}")
        parts = backend.run(split, _folded(x, axis), self.sizes)
        return tuple(part.reshape(_resized(x.shape, axis, part.shape[1])) for part in parts)

    def backward(self, backend: Backend, *dparts: Tensor) -> Gradients:
        return (Concatenate(self.axis).forward(backend, *dparts),)


ARITHMETIC = (Add, MatMul, Multiply, Scale, Sum)  # the other steps only move values


def _folded(x: Tensor, axis: int) -> Tensor:
    return x.reshape(fold(x.shape, axis, axis))


def _resized(shape: Shape, axis: int, *size: int) -> Shape:
    """The shape with another size on this axis, or without the axis if no size is given."""
    return (*shape[:axis], *size, *shape[axis + 1 :])
