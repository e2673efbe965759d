"""Small real data. CREDITS.md, beside this file, says whose it is."""

from refnet.datasets.digits import load_digits
from refnet.datasets.electricity import load_electricity

__all__ = ["load_digits", "load_electricity"]
