"""Every planted fault is caught, and no correct variant is. benchmarks/oracle.py has more seeds."""

import numpy as np
import pytest

from refnet.testing import check_implementation
from tests.oracle.correct import VARIANTS
from tests.oracle.faults import FAULTS

GENTLER_SUMS = ("pairwise", "reversed", "32 lanes")  # none rounds worse than the sequential one


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_explained(name, shared_cases):
    layer, functions, hint, options = FAULTS[name]
    widest = np.inf if "wider" in hint else 1025  # the widest cases take most of the time
    cases = [case for case in shared_cases(layer, options) if case.width <= widest]
    report = check_implementation(layer, *functions, cases=cases)
    assert report.verdict == "FAILED"
    assert not any("raised" in outcome.worst.problem for outcome in report.failures)
    assert hint in " ".join([*report.hints, report.failures[0].worst.problem])


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.thorough(name=[name for name in VARIANTS if not name.endswith(GENTLER_SUMS)])
def test_a_correct_variant_passes_even_when_strict(name, shared_cases):
    layer, options, functions = VARIANTS[name]
    narrow = [case for seed in (1, 2) for case in shared_cases(layer, options, seed, max_width=8)]
    cases = shared_cases(layer, options) + narrow
    check_implementation(layer, *functions, cases=cases, strict=True).assert_ok()
