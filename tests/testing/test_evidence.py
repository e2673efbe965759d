"""Every planted fault is caught, and no correct variant is."""

import numpy as np
import pytest

from benchmarks.implementations.correct import VARIANTS
from refnet.testing import check_implementation
from tests.testing.faults import FAULTS

IN_A_PLAIN_RUN = [
    "softmax, sequential",
    "softmax, online",
    "softmax, base 2",
    "layer_norm, Welford",
    "reduction sum, sequential",
    "reduction max",
]


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.thorough
def test_a_planted_fault_is_caught_and_explained(name, shared_cases):
    layer, functions, hint, options = FAULTS[name]
    # The largest cases take most of the time, so a fault has to be caught without them, unless it
    # lies in the width or in the number of rows.
    widest = np.inf if "width >" in hint else 1025
    cases = [
        case
        for case in shared_cases(layer, options)
        if case.width <= widest
        and (case.kind != "many-rows" or "65,536" in hint)
        and (case.kind != "sizes" or case.size < 10_000 or "width >" in hint)
    ]
    report = check_implementation(layer, *functions, cases=cases)
    assert report.verdict == "FAILED"
    assert not any("raised" in outcome.worst.problem for outcome in report.failures)
    assert hint in " ".join([*report.hints, report.failures[0].worst.problem])


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.thorough
@pytest.mark.exhaustive(name=[name for name in VARIANTS if not name.startswith("linear")])
def test_a_correct_variant_passes_even_when_strict(name, shared_cases):
    layer, options, functions = VARIANTS[name]
    narrow = [case for seed in (1, 2) for case in shared_cases(layer, options, seed, max_width=8)]
    cases = shared_cases(layer, options) + narrow
    check_implementation(layer, *functions, cases=cases, strict=True).assert_ok()
