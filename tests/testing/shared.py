"""A check whose cases and references are computed once, since many candidates share them."""

from functools import cache

import pytest

from refnet.testing import check_implementation, list_cases, oracle
from refnet.testing.verdicts.expected import expected_of_case

remembered_reference = cache(expected_of_case)


@cache
def cases_of(layer, dtype="float32", options=(), seed=0, max_width=None):
    skip = ["many-rows"] if max_width else []
    return list_cases(layer, dtype, dict(options), seed=seed, max_width=max_width, skip=skip)


def check(layer, functions, dtype="float32", options=(), where=lambda case: True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oracle, "expected_of_case", remembered_reference)
        cases = list(filter(where, cases_of(layer, dtype, options)))
        return check_implementation(layer, *functions, cases=cases)


def fast_dense(x, weight, bias):
    return x @ weight.T + bias
