import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from refnet.core.checks import Shape
from refnet.layers.quantile_loss import QuantileLoss
from refnet.testing.cases.limits import check_elements
from refnet.testing.cases.patterns import MANY_ROWS
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs, Options
from refnet.testing.conventions import KINK, Amendment, CandidateRun, any_subgradient
from refnet.testing.spec import Benchmark, Docs, Example, Peers, Spec

MAX_QUANTILES = 2**20  # in a benchmark, since the layer keeps them in a Python tuple


def with_predictions(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """It is the targets that have been drawn, and that get the hard values."""
    (target,), count = case.inputs, len(request.option("quantiles"))
    request.check_fits(case.kind, *target.shape, count)
    predictions = case.rng.normal(size=(*target.shape, count))
    if case.kind == "kink":
        predictions[..., 0] = target
    yield case._replace(inputs=(predictions, target))


INPUTS = Inputs(
    "...",
    ("one-hot", "kink", "large-sum"),
    # `max_width` limits the rows here, but only `skip` should leave out this kind.
    extra=lambda request: replace(request, max_width=math.inf).draw(
        "many-rows", {"rows": MANY_ROWS}
    ),
    finish=with_predictions,
)


def kink_at_the_target(run: CandidateRun) -> Amendment | None:
    return any_subgradient(run, kink=np.asarray(run.inputs[1], np.float64)[..., None])


def in_torch(
    torch: Any, layer: QuantileLoss, params: dict[str, Any], predictions: Any, target: Any
) -> Any:
    q, shortfall = predictions.new_tensor(layer.quantiles), target[..., None] - predictions
    return torch.maximum(q * shortfall, (q - 1) * shortfall).sum(-1).mean()


def evenly_spaced_quantiles(shape: Shape) -> Options:
    check_elements("quantile_loss", "its quantiles", shape[-1], MAX_QUANTILES)
    return {"quantiles": [(n + 0.5) / shape[-1] for n in range(shape[-1])]}


SPEC = Spec(
    name="quantile_loss",
    docs=Docs(flops="3 a prediction"),
    inputs=INPUTS,
    conventions=[KINK._replace(amendment=kink_at_the_target)],
    examples=lambda rows, cols: [Example("", [(2, rows, 3), (2, rows)])],
    peers=Peers(torch=in_torch),
    benchmark=Benchmark(
        options=evenly_spaced_quantiles, fixed_inputs=lambda layer, shape: [shape[:-1]]
    ),
)
