"""A PyTorch function or module as a NumPy formula. Importing this package imports PyTorch."""

from refnet.testing.numerics.lowering.reference import Lowered, lowered

__all__ = ["Lowered", "lowered"]
