"""The oracle's verdicts on kernels and their mutants."""

import time
from dataclasses import dataclass, field
from functools import lru_cache
from unittest.mock import patch

import numpy as np

from benchmarks.mutation.limits import Runaway, guarded, time_allowed
from refnet.testing import check_implementation, oracle


@dataclass
class Verdicts:
    caught: dict = field(default_factory=dict)  # for each mutant, the first case that it failed
    raised: set = field(default_factory=set)  # the caught mutants that raised an exception there
    runaways: set = field(default_factory=set)
    alarms: list = field(default_factory=list)  # the cases on which an original was not ok


@np.errstate(all="ignore")
def judge(operation, kernels, mutants, cases):
    """Run the originals on every case, and each mutant until it fails one, smallest first."""
    verdicts = Verdicts()
    # A case has one reference with the gradients and one without, and all the mutants share them.
    with patch.object(oracle, "expected_of_case", lru_cache(maxsize=2)(oracle.expected_of_case)):
        for case in sorted(cases, key=_elements):
            saved = operation.saved(case.arguments) if operation.backward in kernels else None
            for kernel in kernels:
                settled = verdicts.caught.keys() | verdicts.runaways
                left = [m for m in mutants if m.original is kernel and m not in settled]
                _judge_case(operation, kernel, left, case, saved, verdicts)
    return verdicts


def _elements(case):
    return sum(x.size for x in (*case.inputs, *case.params.values())) + np.size(case.dy)


def _judge_case(operation, kernel, mutants, case, saved, verdicts):
    is_backward = kernel is operation.backward
    if is_backward and case.dy is None:
        return

    def run(function):
        if is_backward:
            return function(case.laid_out(case.dy), *case.arguments, *saved)
        return function(*case.arguments)[:1]

    def check(outcome):
        """A forward kernel is judged alone, and a backward one beside a correct output."""

        def replay(*_):
            if isinstance(outcome, Exception):
                raise outcome
            return outcome if is_backward else outcome[0]

        passes = (lambda *_: saved[0], replay) if is_backward else (replay,)
        return check_implementation(operation.layer, *passes, cases=[case])

    began = time.process_time()
    original = run(kernel)
    seconds = time_allowed(began)
    report = check(original)
    if not report.ok:
        verdicts.alarms.append((kernel, case.name, report.verdict, str(report.outcomes[0].worst)))
    if report.verdict == "FAILED":
        return  # a case that fails the original is no evidence against a mutant

    for mutant in mutants:
        try:
            outcome = run(guarded(mutant.function, seconds))
            if all(map(_same_bits, outcome, original)):
                continue  # it would get the original's verdict
        except Runaway:
            verdicts.runaways.add(mutant)
            continue
        except Exception as error:
            outcome = error
        if check(outcome).verdict == "FAILED":
            verdicts.caught[mutant] = case.name
            if isinstance(outcome, Exception):
                verdicts.raised.add(mutant)


def _same_bits(a, b):
    return a is b or (a.shape == b.shape and a.tobytes() == b.tobytes())
