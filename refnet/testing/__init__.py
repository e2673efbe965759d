"""Checks for any layer, your own included."""

from refnet.testing.comparison import Comparison
from refnet.testing.gradients import check_gradients
from refnet.testing.parity import check_parity
from refnet.testing.report import Report

__all__ = ["Comparison", "Report", "check_gradients", "check_parity"]
