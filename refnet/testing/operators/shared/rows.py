"""The inputs of the layers that work on rows. Each names the hard values that suit it."""

from collections.abc import Iterator

import numpy as np

from refnet.core.registry import create
from refnet.testing.cases.limits import MAX_ELEMENTS
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.sizes import LARGEST_TESTED, Rule

ACTIVATION = Inputs("... width", ("tails", "kink", "overflow", "negative", "nan"))


def along(x: np.ndarray, axis: int) -> np.ndarray:
    """The rows moved from the last axis to `axis`, with as many more axes as that takes."""
    missing = max(axis + 1, -axis) - x.ndim
    return np.moveaxis(x.reshape((1,) * missing + x.shape), -1, axis)


def from_axis(case: CaseInputs, axis: int) -> CaseInputs:
    """The first input, reshaped so that the axes from `axis` on hold one row between them."""
    x, *others = case.inputs
    *lead, n = x.shape
    if axis == 0:
        return case._replace(inputs=(x.reshape(-1, n)[-1], *others), sizes=case.sizes | {"rows": 1})
    shape = (*lead, *[1] * (-axis - 1), n) if axis < 0 else (-1, *[1] * (axis + x.ndim - 3), n)
    return case._replace(inputs=(x.reshape(shape), *others))


def wide_enough(request: CaseRequest) -> dict[str, Rule]:
    """In rows of one or two elements, a composite's gradients are nearly all rounding error."""
    names = request.inputs.widths or ["width"]
    given = {
        *request.sizes,
        *(s for s, o in request.inputs.options.items() if o in request.options),
    }
    least = int(max(1, min(3, request.max_width)))
    return {name: range(least, LARGEST_TESTED) for name in names[:1] if name not in given}


# A composite's parts meet the hardest rows by themselves, so these test how the parts are wired.
COMPOSITE = Inputs(
    "... width",
    ("one-hot", "constant", "padding", "tiny", "overflow"),
    largest={"rows": 1025, "width": 129},
    options={"width": "features"},
    rules=wide_enough,
    work=lambda sizes, budget: 40_000 + 5 * (sizes["rows"] + sizes["width"]) * sizes["width"],
)


def _widths_that_it_takes(request: CaseRequest) -> dict[str, Rule]:
    """A layer that refuses other widths is taken to have its own among its integer options."""
    integers = {value for value in request.options.values() if type(value) is int}
    own = [n for n in integers if 0 < n < MAX_ELEMENTS / 10 and _takes(request, np.ones((2, n)))]
    is_limited = any(not _takes(request, np.ones((2, 2 * n))) for n in own)
    return {"width": own} if is_limited else wide_enough(request)


def _at_each_integer_option(request: CaseRequest) -> Iterator[CaseInputs]:
    integers = sorted({value for value in request.options.values() if type(value) is int})
    return request.draw("random", *({"width": n} for n in integers if 0 < n < MAX_ELEMENTS / 10))


def _takes(request: CaseRequest, x: np.ndarray) -> bool:
    try:
        create(request.layer, **request.options).astype(np.float64)(x)
    except ValueError:
        return False
    return True


# For a user's own layer of one input. Any integer option may be the one width that it takes.
UNKNOWN_LAYER = COMPOSITE._replace(
    kinds=(*COMPOSITE.kinds, "negative", "tails"),
    options={},
    rules=_widths_that_it_takes,
    extra=_at_each_integer_option,
    finish=lambda request, case: [case] if _takes(request, *case.inputs) else [],
)
