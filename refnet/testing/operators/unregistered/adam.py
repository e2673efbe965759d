from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from refnet.core import checks
from refnet.core.layer import Layer
from refnet.cpu.optim import adam_step
from refnet.optim import checked_betas
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.known_bugs import KnownBug, other_options
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.numerics.precision import rounded
from refnet.testing.numerics.tracking.array import Tracked, track
from refnet.testing.operators.unregistered.steps import gradients, step_bug, step_inputs, weights
from refnet.testing.spec import Outputs, Spec

OUTPUTS = (OUTPUT, "exp_avg", "exp_avg_sq")
# These overflow a counter of 8 and of 16 bits. At the larger one, the bias corrections are 1.
LATE_STEPS = (300, 100_000)


class AdamStep(Layer):
    """The output is the new weight, and the cache holds the new moments."""

    decoupled = False

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.lr = checks.not_negative(self, "lr", lr)
        self.betas = checked_betas(self, "betas", betas)
        self.eps = checks.not_negative(self, "eps", eps)
        self.weight_decay = checks.not_negative(self, "weight_decay", weight_decay)

    def forward(
        self, weight: Any, grad: Any, mean: Any, square: Any, step: Any, **_: Any
    ) -> tuple[Any, Any]:
        betas: Any = self.betas
        # Most kernels get the betas in float32, where 1 - 0.999 keeps four digits, so their
        # rounding is tracked. In 16-bit arithmetic it is small beside the other errors.
        if isinstance(weight, Tracked) and weight.tracker.precision.compute.itemsize > 2:
            betas = [track(weight.tracker, beta) for beta in betas]
        options = (self.lr, betas, self.eps, int(step), self.weight_decay, self.decoupled)
        weight, *moments = self.backend.run(adam_step, weight, grad, mean, square, *options)
        return weight, moments


class AdamWStep(AdamStep):
    decoupled = True

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)


def kinds(request: CaseRequest) -> list[str]:
    needing_eps = ["zero-gradient", "tiny"] * bool(request.option("eps"))  # or they would be 0 / 0
    return ["first-step", "late-step", "cancelling", "overflow", "nan", *needing_eps]


def arrays(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """The moments have the sizes that the earlier steps would have left."""
    (beta1, beta2), kind, rng = request.option("betas"), case.kind, case.rng
    if kind == "cancelling":
        yield _cancelling(request, case)
        return
    grad, scale = gradients(kind, rng, shape := case.inputs[0].shape)
    steps = {"first-step": [1], "late-step": LATE_STEPS, "tiny": [1, 10]}
    for step in steps.get(kind, [rng.integers(2, 6)]):
        mean = (1 - beta1 ** (step - 1)) * scale * rng.uniform(-1, 1, shape)
        square = (1 - beta2 ** (step - 1)) * (scale * rng.uniform(1, 2, shape)) ** 2
        square = np.minimum(square, 2**15)  # which float16 can store
        weight = weights(kind, rng, shape)
        yield case._replace(inputs=(weight, grad, mean, square, np.array(step, np.int64)))


def _cancelling(request: CaseRequest, case: CaseInputs) -> CaseInputs:
    """The step takes away nearly all of the weight, and a decay of 0.001% shows in what is left.

    Beside the whole weight, so small a decay would be lost when the result is rounded to 16 bits.
    """
    zeros, step = np.zeros(case.inputs[0].shape), np.array(LATE_STEPS[-1], np.int64)
    mean, square = (
        rounded(size * case.rng.uniform(1, 2, zeros.shape), request.dtype) for size in (100, 0.01)
    )
    without_decay = AdamStep(*map(request.option, ("lr", "betas", "eps")))
    change = without_decay(zeros, zeros, np.float64(mean), np.float64(square), step)
    return case._replace(inputs=(np.clip(-change, -1e4, 1e4), zeros, mean, square, step))


def _faulty(
    layer: AdamStep,
    weight: Any,
    grad: Any,
    mean: Any,
    square: Any,
    step: int,
    *,
    corrected: tuple[bool, bool] = (True, True),
    eps_at: str = "after",
    shift: int = 0,
    other_decay: bool = False,
) -> dict[str, Any]:
    """The step, with the bug that a keyword names."""
    (beta1, beta2), eps = layer.betas, layer.eps
    if layer.decoupled != other_decay:
        weight = (1 - layer.lr * layer.weight_decay) * weight
    else:
        grad = grad + layer.weight_decay * weight
    mean = beta1 * mean + (1 - beta1) * grad
    square = beta2 * square + (1 - beta2) * grad * grad
    first = 1 - beta1 ** (step + shift) if corrected[0] else 1
    second = 1 - beta2 ** (step + shift) if corrected[1] else 1
    divisor = {
        "after": np.sqrt(square / second) + eps,
        "inside": np.sqrt(square / second + eps),
        "before": (np.sqrt(square) + eps) / np.sqrt(second),
    }[eps_at]
    return dict(
        zip(OUTPUTS, (weight - layer.lr * mean / first / divisor, mean, square), strict=True)
    )


def _bug(hint: str, **bug: Any) -> KnownBug:
    return step_bug(hint, partial(_faulty, **bug))


KNOWN_BUGS = [
    *other_options("weight_decay", 0.0, 0.01),
    *other_options("eps", 1e-8, 1e-7, 1e-6, 0.0),
    _bug("a step without bias correction.", corrected=(False, False)),
    _bug("a step without the first moment's bias correction.", corrected=(False, True)),
    _bug("a step without the second moment's bias correction.", corrected=(True, False)),
    _bug("eps inside the root: it belongs outside.", eps_at="inside"),
    _bug("eps added before the bias correction: PyTorch adds it after.", eps_at="before"),
    _bug("the next step's bias correction: `step` already counts this step.", shift=1),
    _bug("the last step's bias correction: the first step is number 1.", shift=-1),
]


def _spec(name: str, layer_class: type[AdamStep], other_decay: str) -> Spec:
    return Spec(
        name=name,
        layer_class=layer_class,
        subtle_options=["weight_decay"],
        inputs=step_inputs(kinds, arrays)._replace(counters=[4]),
        outputs=Outputs(
            statistics={
                "exp_avg": lambda layer, cache, *inputs: cache[0],
                "exp_avg_sq": lambda layer, cache, *inputs: cache[1],
            },
            default=lambda options: OUTPUTS,
            in_place=lambda weight, grad, mean, square, step: dict(
                zip(OUTPUTS, (weight, mean, square), strict=True)
            ),
        ),
        known_bugs=[_bug(other_decay, other_decay=True), *KNOWN_BUGS],
    )


ADAM = _spec("adam", AdamStep, 'decoupled weight decay: is "adamw" meant?')
ADAMW = _spec("adamw", AdamWStep, 'weight decay that is added to the gradient: is "adam" meant?')
