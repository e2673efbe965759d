"""Checks for any layer, your own included, and for anyone's implementation of one.

Each part of this package imports only from the lines below its own:

- `parity`, `gradients`, `oracle`, `matching`, `op` and `activations/`: the public checks
- `listing`: `list_cases`, which turns what a spec yields into whole cases
- `verdicts/`: comparison, diagnosis, reports and exports
- `options`, `examples` and `layer_table`: what else is read from the specs
- `operators/`: one spec for each operation
- `spec`: the record that describes an operation
- `conventions` and `known_bugs`: how a result may differ from ours, rightly and wrongly
- `cases/`: the hard inputs
- `numerics/` and `sizes`: error tracking and derivatives, and the named sizes of an operation
"""

from refnet.testing.activations import check_activations
from refnet.testing.activations.report import ActivationReport
from refnet.testing.cases.case import Case
from refnet.testing.gradients import check_gradients
from refnet.testing.listing import list_cases
from refnet.testing.matching import assert_matches
from refnet.testing.op import Op
from refnet.testing.oracle import check_implementation
from refnet.testing.parity import check_parity
from refnet.testing.verdicts.comparison import Comparison
from refnet.testing.verdicts.report import Report

__all__ = [
    "ActivationReport",
    "Case",
    "Comparison",
    "Op",
    "Report",
    "assert_matches",
    "check_activations",
    "check_gradients",
    "check_implementation",
    "check_parity",
    "list_cases",
]
