from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from refnet.core import checks
from refnet.core.layer import Layer
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.conventions import Amendment, CandidateRun, Convention
from refnet.testing.known_bugs import KnownBug
from refnet.testing.numerics.passes import OUTPUT, named_outputs
from refnet.testing.numerics.precision import largest
from refnet.testing.operators.optimizers.steps import step_bug
from refnet.testing.sizes import Size, SizeSpec
from refnet.testing.spec import Spec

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


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    max_norm = request.option("max_norm")

    def case(kind: str, grads: list[np.ndarray], norm: float) -> CaseInputs:
        factor = min(norm, largest(request.dtype) / 2) / _norm(*grads)
        if kind == "nan":
            grads[-1][-1] = np.nan
        return CaseInputs(kind, grads[0].size, tuple(factor * grad for grad in grads))

    for n in (4, 1025):
        sizes = request.fit(elements=n, tensors=3)
        for kind, multiples in NORMS.items():
            for turn, multiple in enumerate(multiples):
                grads = _gradients(request, request.rng(kind, n, turn), **sizes)
                # The last element of one tensor makes most of the norm. The tensors take turns.
                if kind == "spike":
                    grads[turn % len(grads)][-1] = 10 * _norm(*grads)
                yield case(kind, grads, multiple * max_norm)
        # The squares overflow float16, and the norm does not.
        yield case("large-sum", _gradients(request, request.rng("large-sum", n), **sizes), 20_000)
    rng = request.rng("rank")
    yield case(
        "rank", [rng.normal(size=shape) for shape in ((8, 16), (8,), (2, 4, 4))], 3 * max_norm
    )
    for sizes in request.sweep():
        yield case("sizes", _gradients(request, request.rng("sizes", sizes), **sizes), 3 * max_norm)


def _gradients(
    request: CaseRequest, rng: Generator, tensors: int, elements: int
) -> list[np.ndarray]:
    """Vectors of unequal lengths and sizes. The first is the longest."""
    request.check_fits("sizes", tensors * elements)
    others = [request.fit(elements=int(n)) for n in rng.integers(elements, size=tensors - 1) + 1]
    lengths = [elements, *(min(sizes["elements"], elements) for sizes in others)]
    return [rng.normal(0, rng.uniform(0.5, 2), length) for length in lengths]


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
    formula=ClipGradNorm,
    cases=cases,
    sizes=SizeSpec(
        {"tensors": Size(129), "elements": Size(65_537, is_width=True)},
        lambda case: {"tensors": len(case.inputs), "elements": case.width},
        max_work=200_000,  # A sum of many more terms in order would leave the norm inconclusive.
    ),
    statistics={NORM: lambda layer, cache, *grads: cache},
    default_outputs=lambda options: (OUTPUT, NORM),
    in_place=lambda *grads: {OUTPUT: grads},
    any_wider_result=True,  # The squares are often added up in float64.
    conventions=[
        Convention("norm plus 1e-6", "the factor is max_norm / (norm + 1e-6)", _with_offset),
        Convention(
            "NaN norm", "a norm of NaN does not leave the gradients alone", _any_gradients_for_nan
        ),
    ],
    known_bugs=KNOWN_BUGS,
)
