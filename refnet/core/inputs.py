"""From what users pass to an array of real numbers, on the host or already on the device."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnet._util.dlpack import as_host_array
from refnet._util.dtypes import FLOAT_TYPES, as_written, is_float_type
from refnet.core.backends import Backend, Tensor
from refnet.core.checks import error_message
from refnet.core.sharing import forward_author
from refnet.cuda import DeviceArray

EXPECTED_DTYPES = f"{', '.join(FLOAT_TYPES)} or integers"


def as_numbers(owner: object, name: str, value: Any, backend: Backend) -> Tensor:
    try:
        array = backend.adopt(value)
    except TypeError as error:
        raise TypeError(f"{type(owner).__name__}: {name} {error}") from error
    if array is None:
        array = _on_host(owner, name, value)
    if array.dtype.kind not in "biu" and not is_float_type(array.dtype):
        got = "is None" if value is None else f"has dtype {array.dtype}"
        raise TypeError(error_message(owner, name, got, EXPECTED_DTYPES))
    return array


def _on_host(owner: object, name: str, value: Any) -> np.ndarray:
    if np.ma.is_masked(value):
        expected = f"a plain array; say what they stand for with {name}.filled(value)"
        raise TypeError(error_message(owner, name, "has masked entries", expected))
    try:
        array = as_host_array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        got = f"cannot be read as an array ({error})"
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(error_message(owner, name, got, "a regular array of numbers")) from error
    # Another library's array, such as a PyTorch tensor, shares its memory with ours. A cache must
    # not, and `forward_on_copies` has copied only the NumPy arrays.
    is_shared = forward_author() and not isinstance(value, np.ndarray | list | tuple)
    return array.copy() if is_shared else array


def as_type_of(
    owner: object, name: str, value: Any, backend: Backend, other: str, dtype: np.dtype
) -> Tensor:
    """An input that must have `dtype`, as the input `other` has. Integers are converted."""
    array = as_numbers(owner, name, value, backend)
    if (found := own_float_type(value, array)) is not None and found != dtype:
        expected = f"{dtype}, as {other} has. Write {name}.astype({as_written(dtype)})"
        raise TypeError(error_message(owner, name, f"has dtype {found}", expected))
    return backend.asarray(array, dtype)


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
    # Labels on the device are fetched only if one is wrong, so that the error can name it.
    return backend.asarray(check_labels(owner, name, array, classes, ignore_label), np.int64)


def check_labels(
    owner: object, name: str, array: Tensor, classes: ArrayLike, ignore_label: int | None = None
) -> np.ndarray:
    """The same on the host, where `classes` may differ along the last axis."""
    array = np.asarray(array)
    is_plain = array.dtype == np.int64 and array.size and isinstance(classes, int)
    if is_plain and ignore_label is None and 0 <= array.min() <= array.max() < classes:
        return array.copy()  # the usual case, which has nothing to convert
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
        raise ValueError(error_message(owner, name, f"is {array[position]}", expected))
    return np.where(ignored, -1, values).astype(np.int64)


def own_float_type(value: Any, array: np.ndarray | DeviceArray) -> np.dtype | None:
    """The float type that the user chose; None for integers, and for Python's lists and numbers."""
    if array.dtype.kind in "biu" or isinstance(value, list | tuple) or type(value) is float:
        return None
    return array.dtype.newbyteorder("=")
