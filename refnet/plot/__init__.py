"""Plots for lessons and reports.

Each draws on `ax`, or on a new figure, and returns the axes. What colour tells apart, shape or
lightness tells apart too.
"""

from refnet.plot.accesses import memory_accesses
from refnet.plot.activations import activation_errors
from refnet.plot.derivatives import gradient_check, jacobian
from refnet.plot.errors import error_growth, error_map
from refnet.plot.forecasts import forecast
from refnet.plot.kernels import roofline
from refnet.plot.training import gradient_flow, gradient_norms, loss_curves

__all__ = [
    "activation_errors",
    "error_growth",
    "error_map",
    "forecast",
    "gradient_check",
    "gradient_flow",
    "gradient_norms",
    "jacobian",
    "loss_curves",
    "memory_accesses",
    "roofline",
]
