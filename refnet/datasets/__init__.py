"""Small real data. CREDITS.md, beside this file, says whose it is."""

from refnet.datasets.digits import load_digits

__all__ = ["load_digits"]
