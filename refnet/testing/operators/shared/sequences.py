"""The inputs of the composites that project queries, keys and values before they attend."""

from collections.abc import Iterator

from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.cases.sweep import CASE_WORK
from refnet.testing.sizes import Rule, Sizes


def equal_unless_wanted(request: CaseRequest) -> dict[str, Rule]:
    return {} if request.wants("unequal") else {"queries": lambda queries, keys: queries == keys}


def _tagged(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    is_unequal = case.sizes["queries"] != case.sizes["keys"]
    yield case._replace(tags=case.tags + ("unequal",) * is_unequal)


def projected_attention(width: str) -> Inputs:
    """`width` is the name of the option that gives the number of features."""

    def work(sizes: Sizes, budget: float) -> float:
        batch, queries, n, keys = sizes.values()
        # It is deep, so its reference runs seven times, and even the smallest case is costly.
        return 0.4 * CASE_WORK + 40 * (n * n + batch * (queries * keys + (queries + keys) * n))

    return Inputs(
        f"batch queries {width}, batch keys {width}, batch keys {width}",
        without=["long-sum", "many-rows", "huge"],
        largest={"batch": 9, "queries": 129, "keys": 129, width: 65},
        usual={"batch": 2, "queries": 5, "keys": 5, width: 8},
        widths=[width, "queries", "keys"],
        options={width: width},
        work=work,
        extra=lambda request: request.draw("unequal", {"queries": 3}),
        finish=_tagged,
    )
