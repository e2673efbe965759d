"""Checks for any layer, your own included, and for anyone's implementation of one."""

from refnet.testing.activations import ActivationReport, check_activations
from refnet.testing.cases import Case, list_cases
from refnet.testing.gradients import check_gradients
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
