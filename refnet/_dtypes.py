"""The types that refnet stores, and the type in which it computes on each."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

STORAGE_TYPES = (np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64))


def compute_type(storage: DTypeLike) -> Any:
    """float32 for float16, whose range and precision are too small to add up in."""
    return np.promote_types(storage, np.float32)
