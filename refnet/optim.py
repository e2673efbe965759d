"""Optimisers, and gradient clipping. Each works on the back end that its arrays are on."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from refnet._dtypes import compute_type
from refnet.cuda import DeviceArray
from refnet.layers import checks
from refnet.layers.backends import CPU, CUDA, Backend, Tensor
from refnet.layers.base import Grads, Layer
from refnet.layers.checks import complaint
from refnet.layers.intake import as_numbers, own_float_type

__all__ = ["SGD", "Adam", "clip_by_global_norm"]


class _State(NamedTuple):
    """What is kept for one parameter. All but `stored` is flat, and in the compute type."""

    stored: Tensor  # the array that the layer was last given
    master: Tensor  # float16 would round small updates away
    moments: tuple[Tensor, ...]


class _Optimizer:
    _moment_count: int

    def __init__(self, layer: Layer, lr: float) -> None:
        if not isinstance(layer, Layer):
            came = "is a dict" if isinstance(layer, dict) else f"is a {type(layer).__name__}"
            raise TypeError(complaint(self, "layer", came, "a Layer"))
        self.layer = layer
        self.lr = checks.not_negative(self, "lr", lr)
        self._steps = 0
        self._states: dict[str, _State] = {}

    def step(self, grads: Mapping[str, Any]) -> None:
        """Give the layer updated parameters, from the gradients that its `backward` returned."""
        layer, backend = self.layer, self.layer.backend
        params = layer.params
        layer._check_names("grads", grads)
        wide = {name: self._take(name, grads[name], param) for name, param in params.items()}

        self._steps += 1
        updated = {}
        for name, *aliases in layer._aliases():
            param = params[name]
            grad = reduce(backend.add, (wide[alias] for alias in aliases), wide[name])
            master, moments = self._resume(name, param)
            master, *new_moments = self._update(master, grad, moments)
            updated[name] = backend.asarray(master, param.dtype).reshape(param.shape)
            self._states[name] = _State(updated[name], master, tuple(new_moments))
        layer._replace_params(updated)

    def _take(self, name: str, grad: Any, param: Tensor) -> Tensor:
        what = f"grads[{name!r}]"
        grad = as_numbers(self, what, grad, self.layer.backend)
        if grad.shape != param.shape:
            raise ValueError(complaint(self, what, f"has shape {grad.shape}", str(param.shape)))
        return self.layer.backend.asarray(grad, compute_type(param.dtype)).reshape(-1)

    def _resume(self, name: str, param: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        asarray, real = self.layer.backend.asarray, compute_type(param.dtype)
        state = self._states.get(name)
        if state is None:
            moments = (asarray(np.zeros(param.size, real), real),) * self._moment_count
            return asarray(param, real).reshape(-1), moments
        if state.stored is not param or _edited(param, state.master):  # since the last step
            return asarray(param, real).reshape(-1), state.moments
        return state.master, state.moments

    def _update(
        self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        raise NotImplementedError


def _edited(param: Tensor, master: Tensor) -> bool:
    """Whether someone wrote into a float16 parameter, as only a NumPy array allows."""
    if not isinstance(param, np.ndarray) or param.dtype == master.dtype:
        return False
    return not np.array_equal(param.reshape(-1), CPU.asarray(master, param.dtype))


class SGD(_Optimizer):
    """Stochastic gradient descent with momentum, as PyTorch's."""

    _moment_count = 1

    def __init__(self, layer: Layer, lr: float, momentum: float = 0.0) -> None:
        super().__init__(layer, lr)
        self.momentum = checks.fraction(self, "momentum", momentum)

    def _update(
        self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        options = (float(self.lr), self.momentum)
        weight, velocity = self.layer.backend.sgd_step(weight, grad, *moments, *options)
        # Without momentum nothing is remembered, not even an infinity: 0 * inf would be NaN.
        return (weight, velocity) if self.momentum else (weight, *moments)


class Adam(_Optimizer):
    """Adam (Kingma and Ba), as PyTorch's."""

    _moment_count = 2

    def __init__(
        self,
        layer: Layer,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(layer, lr)
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise TypeError(complaint(self, "betas", f"is {betas!r}", "two numbers"))
        self.betas = tuple(checks.fraction(self, "betas", beta) for beta in betas)
        self.eps = checks.not_negative(self, "eps", eps)

    def _update(
        self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        options = (float(self.lr), self.betas, self.eps, self._steps)
        return self.layer.backend.adam_step(weight, grad, *moments, *options)


def clip_by_global_norm(grads: Mapping[str, Any], max_norm: float) -> tuple[Grads, float]:
    """The gradients scaled down together, if need be, to a norm of `max_norm`; and their old norm.

    The norm is that of all their elements as one vector. If it is infinite or NaN, the gradients
    come back as they are, and the step is best skipped.
    """
    caller = clip_by_global_norm
    if not isinstance(grads, Mapping):
        raise TypeError(complaint(caller, "grads", f"is a {type(grads).__name__}", "a dict"))
    max_norm = checks.number(caller, "max_norm", max_norm, lambda v: v > 0, "a number above 0")
    backend = CUDA if any(isinstance(grad, DeviceArray) for grad in grads.values()) else CPU
    taken = {}
    for name, grad in grads.items():
        array = as_numbers(caller, f"grads[{name!r}]", grad, backend)
        taken[name] = backend.asarray(array, own_float_type(grad, array) or np.float64)

    norm = _norm(backend, taken, np.float32)
    if norm == math.inf:  # exploding gradients, whose squares may only have overflowed
        norm = _norm(backend, taken, np.float64)
    if not max_norm < norm < math.inf:
        return taken, norm
    return {name: backend.scale(grad, max_norm / norm) for name, grad in taken.items()}, norm


def _norm(backend: Backend, grads: Grads, least_type: type) -> float:
    """The squares are summed on the back end, so that the host reads a single number."""
    if not grads:
        return 0.0
    real = np.result_type(least_type, *(grad.dtype for grad in grads.values()))
    rows = (backend.asarray(grad, real).reshape(1, grad.size, 1) for grad in grads.values())
    squares = (backend.reduction_forward(row, "sumsq", 1.0) for row in rows)
    return math.sqrt(float(reduce(backend.add, squares).reshape(())))
