"""Checks for any layer, your own included, and for anyone's implementation of one.

Each part of this package imports only from the lines below its own:

- `parity`, `gradients`, `oracle`, `matching`, `op` and `activations/`: the public checks
- `listing` and `pacing`: `list_cases`, and leaving out what a slow candidate has no time for
- `verdicts/`: comparison, diagnosis, reports and exports
- `options`, `examples` and `layer_table`: what else is read from the specs
- `operators/`: one spec for each operation
- `spec`: the record that describes an operation
- `conventions`, `choices` and `known_bugs`: how a result may differ from ours, rightly and wrongly
- `cases/`: the generator, which makes hard inputs from an operation's shapes
- `numerics/` and `sizes`: error tracking and derivatives, and a user's rules for sizes

Every subject goes the same way: from its spec to cases, for each of those to a reference and a
verdict, and from all the verdicts to a diagnosis.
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
