import math
from collections.abc import Iterator, Mapping

from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.operators.shared.rows import wide_enough
from refnet.testing.sizes import Rule
from refnet.testing.spec import Docs, Example, Spec


def parameter_count(variables: float, features: float, context_dim: float | None) -> float:
    """Each variable has a GRN of its own, and one more scores them all."""
    scorer = features * (variables * (features + variables) + (context_dim or 0))
    return variables * 4 * features * features + scorer


def examples(rows: int, cols: int) -> Iterator[Example]:
    options = {"variables": 3, "features": 4, "context_dim": 2, "dropout": 0.25}
    yield Example("context", [(2, 5, 3, 4), (2, 2)], options)


def with_context(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    (x,), context_dim = case.inputs, request.option("context_dim")
    request.check_fits(case.kind, len(x), context_dim or 0)
    context = [case.rng.normal(size=(len(x), context_dim))] if context_dim else []
    yield case._replace(inputs=(x, *context))


def size_rules(request: CaseRequest) -> Mapping[str, Rule]:
    """Each variable has parameters of its own, so every case has the same number of them."""
    return wide_enough(request) | {"variables": request.option("variables") or 3}


INPUTS = Inputs(
    "... variables features",
    without=["long-sum", "many-rows", "huge"],
    largest={"rows": 65, "features": 33},
    widths=["features"],
    options={"variables": "variables", "features": "features"},
    rules=size_rules,
    work=lambda sizes, budget: 400_000 + 50 * math.prod(sizes.values()),
    finish=with_context,
)

SPEC = Spec(
    name="variable_selection",
    docs=Docs(pytorch="`tft-torch`'s"),
    parameter_count=lambda options: parameter_count(
        options.variables, options.features, options.context_dim
    ),
    inputs=INPUTS,
    examples=examples,
    many_launches=True,
    benchmark=None,
)
