"""From a Numba kernel to PTX, with no GPU."""
