"""Tracing a user's NumPy formula, to derive its rounding errors and its backward pass."""
