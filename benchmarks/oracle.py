"""The evidence in docs/oracle.md. From the checkout, with the dev and peers extras:

python -m benchmarks.oracle [faults] [alarms] [libraries]
"""

import importlib
import sys
from collections import Counter
from functools import partial

import numpy as np
import torch

from refnet.testing import check_implementation, list_cases
from refnet.testing.candidates import Candidate
from refnet.testing.outcomes import expected_of
from refnet.testing.precision import stated_precision
from tests.oracle.correct import VARIANTS
from tests.oracle.faults import FAULTS
from tests.peers import libraries
from tests.peers.known_faults import ADAPTERS, KNOWN_FAULTS, by_library

SEEDS = range(3)
HABITUAL_WIDTHS = (64, 128, 768, 1024)  # what people try with random input


def assert_close(got, expected):
    try:
        torch.testing.assert_close(
            torch.tensor(got), torch.tensor(expected).float(), equal_nan=True
        )
    except AssertionError:
        return False
    return True


# Each with its default tolerances, against the float64 reference.
HABITS = {"np.allclose": partial(np.allclose, equal_nan=True), "assert_close": assert_close}


def rejections(layer, options, candidate, seed=0):
    """For each check, whether it rejects the candidate; and the oracle's report."""
    cases = list_cases(layer, options=options, seed=seed)
    forward, backward, framework = candidate.forward, candidate.backward, candidate.framework
    report = check_implementation(layer, forward, backward, framework=framework, cases=cases)
    verdicts = Counter({"refnet": not report.ok})
    for case in cases if layer != "dropout" else ():  # no fixed tolerance can judge a mask
        answers = candidate.answer(case)
        expected = expected_of(case, stated_precision("float32"), answers.went_backward)
        for habit, close in HABITS.items():
            wrong = not all(close(answers.results[n], e.value) for n, e in expected.items())
            verdicts[f"{habit}, hard cases"] |= wrong
            if case.kind == "random" and case.width in HABITUAL_WIDTHS:
                verdicts[f"{habit}, random input"] |= wrong
    return verdicts, report


def faults():
    caught = Counter()
    for name, (layer, (forward, backward), _, options) in FAULTS.items():
        verdicts, _ = rejections(layer, options, Candidate(forward, backward, "numpy", None))
        caught.update(verdicts)
        print(f"{name:50} {'; '.join(check for check, wrong in verdicts.items() if wrong)}")
    masks = sum(fault.layer == "dropout" for fault in FAULTS.values())
    print(f"\nCaught, of {len(FAULTS)}, of which {masks} in dropout:", dict(caught))


def alarms():
    pool = [(*case, Candidate(*pair, "numpy", None)) for *case, pair in VARIANTS.values()]
    pool += [
        (*case, Candidate(f, None, "torch", None)) for *case, f in libraries.pytorch(torch).values()
    ]
    raised, cases, closest = Counter(), 0, 0
    for seed in SEEDS:
        for layer, options, candidate in pool:
            verdicts, report = rejections(layer, options, candidate, seed)
            raised.update(verdicts)
            cases += len(report.outcomes)
            if not report.conventions:
                closest = max(closest, *(comparison.ratio for comparison in report.comparisons))
            if not report.ok:
                print(f"seed {seed}: {report}")
    print(f"False alarms in {len(pool) * len(SEEDS)} runs of {cases:,} cases:", dict(raised))
    print(f"The closest call of those with refnet's conventions: {closest:.2f} of its allowance")


def other_libraries():
    for library, adapter in ADAPTERS.items():
        module, framework = (
            importlib.import_module(library),
            "torch" if library == "torch" else "numpy",
        )
        for dtype in ("float32", "float16") if library == "torch" else ("float32",):
            print(f"\n{library} {module.__version__}, {dtype}")
            for name, (layer, options, forward) in adapter(module).items():
                report = check_implementation(
                    layer, forward, None, dtype, options, framework=framework
                )
                kinds = sorted({outcome.case.kind for outcome in report.failures})
                if kinds or report.conventions:
                    print(f"  {name}: fails {kinds}; conventions {report.conventions}")
        for fault in (fault for fault in KNOWN_FAULTS if fault.library == library):
            got, right = (np.ravel(x)[:4] for x in (by_library(fault, module), fault.right))
            print(f"  by hand, {fault.what}, {fault.kind}: {fault.tensor} is {got}, not {right}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"faults": faults, "alarms": alarms, "libraries": other_libraries}
    for part in sys.argv[1:] or parts:
        parts[part]()
