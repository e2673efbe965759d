from collections.abc import Iterator

from refnet.testing.cases.families import composite_shapes
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.spec import Docs, Example, Spec


def parameter_count(variables: float, features: float, context_dim: float | None) -> float:
    """Each variable has a GRN of its own, and one more scores them all."""
    scorer = features * (variables * (features + variables) + (context_dim or 0))
    return variables * 4 * features * features + scorer


def examples(rows: int, cols: int) -> Iterator[Example]:
    options = {"variables": 3, "features": 4, "context_dim": 2, "dropout": 0.25}
    yield Example("context", [(2, 5, 3, 4), (2, 2)], options)


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    variables, context_dim = request.option("variables") or 3, request.option("context_dim")
    for kind, rng, lead, n in composite_shapes(request, request.option("features"), rank=(2, 3)):
        inputs = [rng.normal(size=(*lead, variables, n))]
        if context_dim:
            request.check_fits(kind, *lead, context_dim)
            inputs.append(rng.normal(size=(lead[0], context_dim)))
        yield CaseInputs(kind, n, tuple(inputs), {"variables": variables, "features": n})


SPEC = Spec(
    name="variable_selection",
    docs=Docs(pytorch="`tft-torch`'s"),
    parameter_count=lambda options: parameter_count(
        options.variables, options.features, options.context_dim
    ),
    many_launches=True,
    examples=examples,
    cases=cases,
    sizes=None,
    benchmark=None,
)
