"""What none of a check's cases could show. Passing them all is then inconclusive."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from refnet.testing.cases.case import Case
from refnet.testing.cases.request import CaseRequest
from refnet.testing.cases.sweep import constants_in_reach, past
from refnet.testing.numerics.precision import Precision, rounded
from refnet.testing.operators import spec_of
from refnet.testing.verdicts.comparison import compare
from refnet.testing.verdicts.expected import expected_of_case

MOST_TRIED = 5000  # elements, in a case that is tried without an option


def blind_spots(
    request: CaseRequest, cases: Sequence[Case], precision: Precision, **tolerances: float | None
) -> Iterator[str]:
    """Each says what a wrong kernel could get away with, and what to change."""
    for constant, names in constants_in_reach(request) if request.wants("sizes") else ():
        if not any(min(case.sizes[name] for name in names) > constant for case in cases):
            remedy = "Check the same code with a smaller number there"
            yield (
                f"The operation changes at position {constant:,}, and a case in which "
                f"{' and '.join(names)} went past that would take too long. "
                f"{'Raise time_limit' if past(request, constant, names) else remedy}."
            )
    small = [case for case in cases if case.size <= MOST_TRIED] or cases[:1]
    for option in filter(request.option, spec_of(request.layer).subtle_options):
        if not any(_fails_without(option, case, precision, **tolerances) for case in small):
            yield (
                f"A kernel that ignores {option} would pass too, since its effect is smaller than "
                f"the tolerance. Check with a larger {option}, or in a wider type."
            )


def _fails_without(
    option: str, case: Case, precision: Precision, **tolerances: float | None
) -> bool:
    """Whether the correctly rounded results for an option of 0 would fail this case."""
    expected = expected_of_case(case, precision, backward=False, **tolerances)
    ignoring = replace(case, options=case.options | {option: 0.0})
    results = expected_of_case(ignoring, precision, backward=False, rtol=0)
    return not all(
        compare(name, rounded(results[name].value, case.dtype), value, allowed).ok
        for name, (value, allowed, *_) in expected.items()
    )
