import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from refnet.core import checks
from refnet.core.layer import Layer
from refnet.testing.cases.request import LARGEST, CaseInputs, CaseRequest, Inputs
from refnet.testing.conventions import Amendment, CandidateRun, Convention
from refnet.testing.known_bugs import KnownBug
from refnet.testing.numerics.passes import OUTPUT, named_outputs
from refnet.testing.numerics.precision import largest
from refnet.testing.operators.unregistered.steps import step_bug
from refnet.testing.spec import Outputs, Spec

NORM = "norm"
# The norm in each kind of case, as a multiple of max_norm.
NORMS = {
    "random": (1.02, 3, 100),
    "small-norm": (0.98, 0.3),
    "tiny": (1e-4,),
    "zero-gradient": (0,),
    "spike": (3, 3, 3),
    "nan": (3,),
}


class ClipGradNorm(Layer):
    """The formula of `clip_by_global_norm`. The output is a tuple, and the cache is the norm."""

    norm_offset = 0.0

    def __init__(self, max_norm: float = 1.0) -> None:
        expected = "a finite number above 0"
        self.max_norm = checks.number(
            self, "max_norm", max_norm, lambda v: 0 < v < np.inf, expected
        )

    def forward(self, *grads: Any, **_: Any) -> tuple[Any, Any]:
        with np.errstate(all="ignore"):
            norm = _norm(*grads)
            factor = np.minimum(1, self.max_norm / (norm + self.norm_offset))
            return tuple(grad * factor if np.isfinite(norm) else grad for grad in grads), norm


def _norm(*grads: Any) -> Any:
    return np.sqrt(np.sum(np.square(np.concatenate([grad.reshape(-1) for grad in grads]))))


# Cases


def norms(request: CaseRequest) -> Iterator[CaseInputs]:
    """In place of inputs, each case has a multiple of max_norm and its turn, for `gradients`."""
    wanted = ({"tensors": 3, "elements": 4}, {"tensors": 3, "elements": 1025})
    # In "large-sum" the squares overflow float16, and the norm does not.
    for kind, multiples in (NORMS | {"large-sum": (20_000 / request.option("max_norm"),)}).items():
        for turn, multiple in enumerate(multiples):
            yield from (
                c._replace(inputs=(multiple, turn)) for c in request.draw(kind, *wanted, key=turn)
            )
    yield from request.draw("rank", {"tensors": 3, "elements": 128})


def gradients(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """Vectors of unequal lengths and sizes. The first is the longest."""
    (tensors, elements), rng = case.sizes.values(), case.rng
    multiple, turn = case.inputs or (3, 0)
    request.check_fits(case.kind, tensors * elements)
    # The two draws of a second call need the same lengths, so the sizes alone decide those.
    shorter = request.rng(case.sizes).integers(elements, size=tensors - 1) + 1
    fitted = (request.fit({"elements": int(n)}) or case.sizes for n in shorter)
    lengths = [elements, *(min(sizes["elements"], elements) for sizes in fitted)]
    grads = [rng.normal(0, rng.uniform(0.5, 2), length) for length in lengths]
    # The last element of one tensor makes most of the norm. The tensors take turns.
    if case.kind == "spike":
        grads[turn % tensors][-1] = 10 * _norm(*grads)
    norm = min(multiple * request.option("max_norm"), largest(request.dtype) / 2)
    factor = norm / _norm(*grads)
    grads = [factor * grad for grad in grads]
    if case.kind == "nan":
        grads[-1][-1] = np.nan
    if case.kind == "rank":
        grads = [grad.reshape(math.gcd(grad.size, 8), 1, -1) for grad in grads]
    yield case._replace(inputs=tuple(grads))


INPUTS = Inputs(
    "",
    without=["strided", "long-sum", "many-rows"],
    largest={"tensors": 129, "elements": LARGEST},
    widths=["elements"],
    # A sum of many more terms than this allows would leave the norm inconclusive.
    work=lambda sizes, budget: sizes["tensors"] * (3 * sizes["elements"] + 500),
    extra=norms,
    finish=gradients,
)


# Conventions


def _with_offset(run: CandidateRun) -> Amendment:
    layer = ClipGradNorm(run.layer.max_norm)
    layer.norm_offset = 1e-6
    theirs = replace(run, build_layer=lambda: layer).reference_for(run.inputs)
    return lambda expected: theirs


def _any_gradients_for_nan(run: CandidateRun) -> Amendment | None:
    if not any(np.isnan(grad).any() for grad in run.inputs):
        return None
    return lambda expected: {
        name: wanted if name == NORM else wanted._replace(value=run.result(name))
        for name, wanted in expected.items()
    }


# Known bugs


def _bug(hint: str, factor: Any) -> KnownBug:
    """Each gradient is multiplied by `factor(max_norm, grad, grads)`."""

    def formula(layer: ClipGradNorm, *grads: Any) -> dict[str, Any]:
        return named_outputs(tuple(grad * factor(layer.max_norm, grad, grads) for grad in grads))

    return step_bug(hint, formula)


KNOWN_BUGS = [
    _bug(
        "clipping each tensor by its own norm: one norm is taken over all of them.",
        lambda limit, grad, grads: np.minimum(1, limit / _norm(grad)),
    ),
    _bug(
        "scaling up to max_norm too: is the factor limited to 1?",
        lambda limit, grad, grads: limit / _norm(*grads),
    ),
    _bug(
        "adding up the tensors' norms: it is their squares that add.",
        lambda limit, grad, grads: np.minimum(1, limit / sum(map(_norm, grads))),
    ),
    _bug(
        "dividing by the sum of squares: is the root taken?",
        lambda limit, grad, grads: np.minimum(1, limit / _norm(*grads) ** 2),
    ),
    step_bug(
        "the norm after clipping: the one before it is wanted.",
        lambda layer, *grads: {NORM: np.minimum(_norm(*grads), layer.max_norm)},
    ),
]

SPEC = Spec(
    name="clip_grad_norm",
    layer_class=ClipGradNorm,
    inputs=INPUTS,
    outputs=Outputs(
        statistics={NORM: lambda layer, cache, *grads: cache},
        default=lambda options: (OUTPUT, NORM),
        in_place=lambda *grads: {OUTPUT: grads},
        any_wider=True,  # The squares are often added up in float64.
    ),
    conventions=[
        Convention("norm plus 1e-6", "the factor is max_norm / (norm + 1e-6)", _with_offset),
        Convention(
            "NaN norm", "a norm of NaN does not leave the gradients alone", _any_gradients_for_nan
        ),
    ],
    known_bugs=KNOWN_BUGS,
)
