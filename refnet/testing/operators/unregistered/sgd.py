from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.core import checks
from refnet.core.layer import Layer
from refnet.cpu.optim import sgd_step
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.known_bugs import other_options
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.operators.unregistered.steps import gradients, step_bug, step_inputs, weights
from refnet.testing.spec import Outputs, Spec

BUFFER = "momentum_buffer"


class SGDStep(Layer):
    """The output is the new weight, and the cache is the new momentum buffer."""

    def __init__(self, lr: float = 1e-3, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        self.lr = checks.not_negative(self, "lr", lr)
        self.momentum = checks.fraction(self, "momentum", momentum)
        self.weight_decay = checks.not_negative(self, "weight_decay", weight_decay)

    def forward(self, weight: Any, grad: Any, velocity: Any = 0.0, **_: Any) -> tuple[Any, Any]:
        options = (self.lr, self.momentum, self.weight_decay)
        return self.backend.run(sgd_step, weight, grad, velocity, *options)


def kinds(request: CaseRequest) -> list[str]:
    first = ["first-step"] * bool(request.option("momentum"))
    return [*first, "zero-gradient", "tiny", "overflow", "nan"]


def arrays(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    kind, rng, shape = case.kind, case.rng, case.inputs[0].shape
    grad, scale = gradients(kind, rng, shape)
    velocity = np.zeros(shape) if kind == "first-step" else 3 * scale * rng.normal(size=shape)
    inputs = (weights(kind, rng, shape), grad, velocity)
    yield case._replace(inputs=inputs if request.option("momentum") else inputs[:2])


def damped(layer: SGDStep, weight: Any, grad: Any, velocity: Any) -> dict[str, Any]:
    grad = grad + layer.weight_decay * weight
    velocity = layer.momentum * velocity + (1 - layer.momentum) * grad
    return {OUTPUT: weight - layer.lr * velocity, BUFFER: velocity}


def nesterov(layer: SGDStep, weight: Any, grad: Any, velocity: Any) -> dict[str, Any]:
    grad = grad + layer.weight_decay * weight
    velocity = layer.momentum * velocity + grad
    return {OUTPUT: weight - layer.lr * (grad + layer.momentum * velocity), BUFFER: velocity}


def decoupled(layer: SGDStep, weight: Any, grad: Any, velocity: Any) -> dict[str, Any]:
    velocity = layer.momentum * velocity + grad
    return {OUTPUT: weight - layer.lr * (velocity + layer.weight_decay * weight), BUFFER: velocity}


SPEC = Spec(
    name="sgd",
    layer_class=SGDStep,
    subtle_options=["weight_decay"],
    inputs=step_inputs(kinds, arrays),
    outputs=Outputs(
        statistics={BUFFER: lambda layer, cache, *inputs: cache},
        default=lambda options: (OUTPUT, BUFFER) if options.get("momentum") else (),
        in_place=lambda weight, grad, velocity=None: {OUTPUT: weight, BUFFER: velocity},
    ),
    known_bugs=[
        step_bug("a gradient that is multiplied by 1 − momentum, as Adam's is.", damped),
        step_bug("Nesterov momentum.", nesterov),
        step_bug("decoupled weight decay: in SGD it goes through the momentum buffer.", decoupled),
        *other_options("weight_decay", 0.0),
    ],
)
