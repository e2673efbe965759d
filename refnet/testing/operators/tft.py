from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.cases.sweep import CASE_WORK
from refnet.testing.operators import variable_selection
from refnet.testing.operators.shared.rows import wide_enough
from refnet.testing.spec import Docs, Example, Labels, Spec

HISTORY = 4  # time steps, in the cases


def parameter_count(options: Any) -> float:
    width = options.width
    # Apart from attention's heads, the LSTMs, GRNs and gates come to about 32 square matrices.
    count = (32 + 2 * options.heads) * width * width + options.outputs * width
    for group in ("past", "future", "static"):
        classes = getattr(options, f"{group}_categorical")
        variables = getattr(options, f"{group}_numeric") + len(classes)
        count += sum(classes) * width + variable_selection.parameter_count(variables, width, None)
    return count


def examples(rows: int, cols: int) -> Iterator[Example]:
    variables = {"past_numeric": 1, "past_categorical": (3,), "future_numeric": 1}
    inputs = (2, 3, 1), Labels((2, 3, 1), 3), (2, 2, 1)
    yield Example("no static", inputs, {"width": 8, **variables, "heads": 2})


def all_groups(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """All six inputs are passed, with None for the groups that the options leave out."""
    batch, horizon = case.sizes["batch"], request.option("horizon") or 2
    times = {"past": (HISTORY,), "future": (horizon,), "static": ()}
    chosen = any(name.startswith(("past", "future")) for name in request.options)
    groups = {} if chosen else {"past_numeric": 2, "future_numeric": 1}
    request.check_fits(case.kind, batch, request.option("heads"), horizon, HISTORY + horizon)
    inputs: list[np.ndarray | None] = []
    for group, time in times.items():
        numeric = groups.get(f"{group}_numeric", request.option(f"{group}_numeric"))
        classes = request.option(f"{group}_categorical")
        inputs.append(case.rng.normal(size=(batch, *time, numeric)) if numeric else None)
        inputs.append(
            case.rng.integers(classes, size=(batch, *time, len(classes))) if classes else None
        )
    yield case._replace(inputs=tuple(inputs), options=groups)


INPUTS = Inputs(
    "",
    without=["long-sum", "many-rows"],
    largest={"batch": 4, "width": 33},
    usual={"batch": 2, "width": 8},
    widths=["width"],
    options={"width": "width"},
    rules=wide_enough,
    work=lambda sizes, budget: 0.95 * CASE_WORK,  # Its hundreds of steps make any case costly.
    finish=all_groups,
)

SPEC = Spec(
    name="tft",
    docs=Docs(pytorch="`tft-torch`'s", remark=" and the keywords in [forecasting](forecasting.md)"),
    parameter_count=parameter_count,
    placeholder_options=lambda options: {"future_numeric": 1},
    inputs=INPUTS,
    examples=examples,
    many_launches=True,
    benchmark=None,
)
