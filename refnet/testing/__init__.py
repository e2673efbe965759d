"""Checks for any layer, your own included, and for anyone's implementation of one."""

from refnet.testing.cases import Case, list_cases
from refnet.testing.comparison import Comparison
from refnet.testing.gradients import check_gradients
from refnet.testing.matching import assert_matches
from refnet.testing.oracle import check_implementation
from refnet.testing.parity import check_parity
from refnet.testing.report import Report

__all__ = [
    "Case",
    "Comparison",
    "Report",
    "assert_matches",
    "check_gradients",
    "check_implementation",
    "check_parity",
    "list_cases",
]
