"""From what users pass to an array of real numbers, on the host or already on the device."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnet._dtypes import STORAGE_TYPES
from refnet.cuda import DeviceArray
from refnet.layers.backends import Backend, Tensor
from refnet.layers.checks import complaint

EXPECTED_DTYPES = "float16, float32, float64 or integers"


def as_numbers(owner: object, name: str, value: Any, backend: Backend) -> Tensor:
    try:
        array = backend.adopt(value)
    except TypeError as error:
        raise TypeError(f"{type(owner).__name__}: {name} {error}") from error
    if array is None:
        array = _on_host(owner, name, value)
    if array.dtype.kind not in "biu" and array.dtype.newbyteorder("=") not in STORAGE_TYPES:
        came = "is None" if value is None else f"has dtype {array.dtype}"
        raise TypeError(complaint(owner, name, came, EXPECTED_DTYPES))
    return array


def _on_host(owner: object, name: str, value: Any) -> np.ndarray:
    if np.ma.is_masked(value):
        expected = f"a plain array; say what they stand for with {name}.filled(value)"
        raise TypeError(complaint(owner, name, "has masked entries", expected))
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        came = f"cannot be read as an array ({error})"
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(complaint(owner, name, came, "a regular array of numbers")) from error


def as_labels(
    owner: object,
    name: str,
    array: Tensor,
    backend: Backend,
    classes: int,
    ignore_label: int | None = None,
) -> Tensor:
    """Whole numbers below `classes` as the back end's int64, with -1 for the ignore_label."""
    if isinstance(array, DeviceArray):
        labels = backend.to_labels(array, classes, ignore_label)
        if labels is not None:
            return labels
    # Labels on the device come back only to have their fault put into words.
    return backend.asarray(check_labels(owner, name, array, classes, ignore_label), np.int64)


def check_labels(
    owner: object, name: str, array: Tensor, classes: ArrayLike, ignore_label: int | None = None
) -> np.ndarray:
    """The same on the host, where `classes` may differ along the last axis."""
    array = np.asarray(array)
    values = array.astype(np.float64)
    classes = np.broadcast_to(classes, array.shape)
    ignored = values == (np.nan if ignore_label is None else ignore_label)
    faulty = ~ignored & ~((values >= 0) & (values < classes) & (values == np.floor(values)))
    if faulty.any():
        position = np.unravel_index(np.argmax(faulty), faulty.shape)
        name += f"[{', '.join(map(str, position))}]" if position else ""
        expected = f"a whole number from 0 to {classes[position] - 1}"
        if ignore_label is not None:
            expected += f", or the ignore_label {ignore_label}"
        raise ValueError(complaint(owner, name, f"is {array[position]}", expected))
    return np.where(ignored, -1, values).astype(np.int64)


def own_float_type(value: Any, array: np.ndarray | DeviceArray) -> np.dtype | None:
    """The float type that the user chose; None for integers, and for Python's lists and numbers."""
    if array.dtype.kind != "f" or isinstance(value, list | tuple) or type(value) is float:
        return None
    return array.dtype.newbyteorder("=")
