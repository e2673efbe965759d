"""Python values as the bytes of a C function's parameters: pointers, numbers and structs."""

import ctypes
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from refnet.emulator.frontends.host_arrays import host_array
from refnet.emulator.runtime.memory import Memory

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_POINTER = np.dtype(np.uint64)

Member: TypeAlias = "np.ndarray | list[Member]"  # of a struct: a number, or a struct in turn


class CParameter(NamedTuple):
    """A pointer, a number or a struct. PTX alone does not tell a pointer from a 64-bit integer."""

    name: str
    size: int
    is_pointer: bool = False
    pointee: np.dtype | None = None  # None if it may point to anything
    integer: np.dtype | None = None  # the type that an integer is passed as, if it takes one
    real: np.dtype | None = None  # the type that a float is passed as, if it takes one
    any_sign: bool = False  # for PTX, which declares a signed int as unsigned too


def marshal(parameter: CParameter, value: Any, memory: Memory) -> bytes:
    name = parameter.name
    if parameter.is_pointer:
        if value is None:
            return bytes(parameter.size)
        if (array := host_array(name, value)) is not None:
            _check_elements(parameter, array.dtype)
            return _pointer_to(name, array, memory).tobytes()
    is_number = isinstance(value, Real | np.bool_ | ml_dtypes.bfloat16)
    if isinstance(value, Integral | np.bool_) and parameter.integer is not None:
        return _integer(parameter, int(value), parameter.integer)
    if is_number and parameter.real is not None:
        return np.array(float(value)).astype(parameter.real).tobytes()

    if parameter.is_pointer:
        expected = "an array or None" + ", or an integer" * (parameter.integer is not None)
    elif parameter.integer is not None or parameter.real is not None:
        expected = "an integer" if parameter.real is None else "a number"
    else:
        return _struct(parameter, value, memory)
    raise TypeError(f"argument {name!r} is of type {type(value).__name__}; expected {expected}")


def _pointer_to(name: str, array: np.ndarray, memory: Memory) -> np.ndarray:
    if array.dtype.hasobject:
        raise TypeError(f"argument {name!r} holds Python objects, which a kernel cannot read")
    return np.array(memory.add_argument(repr(name), array), _POINTER)


def _check_elements(parameter: CParameter, given: np.dtype) -> None:
    """Bytes may be anything, and an unsigned integer may hold the bits of any type of its size."""
    declared = parameter.pointee
    if declared is None or declared == given or (declared.kind in "iu" and declared.itemsize == 1):
        return
    holds_bits = declared.kind == "u" or (declared.itemsize <= 2 and given.kind in "iu")
    if declared.itemsize != given.itemsize or not (
        holds_bits or {declared.kind, given.kind} == {"i", "u"}
    ):
        raise TypeError(
            f"argument {parameter.name!r} is an array of {given}, and the kernel takes a pointer "
            f"to {declared}. Convert it with astype, or reinterpret it with view"
        )


def _integer(parameter: CParameter, value: int, dtype: np.dtype) -> bytes:
    bits = 8 * dtype.itemsize
    low = -(2 ** (bits - 1)) if dtype.kind == "i" or parameter.any_sign else 0
    high = 2 ** {"b": 1, "i": bits - 1, "u": bits}[dtype.kind] - 1
    if not low <= value <= high:
        raise ValueError(f"argument {parameter.name!r} is {value}; expected {low} to {high}")
    return (value % 2**bits).to_bytes(dtype.itemsize, "little")


def _struct(parameter: CParameter, value: Any, memory: Memory) -> bytes:
    """A tuple is laid out here. A record or a ctypes structure comes with its own layout."""
    name = parameter.name
    if isinstance(value, tuple):
        data = _laid_out(parameter, _member(name, value, memory))
    elif isinstance(value, np.generic | ctypes.Structure | ctypes.Union | bytes) or (
        isinstance(value, np.ndarray) and value.dtype.names and value.size == 1
    ):
        data = value.tobytes() if isinstance(value, np.generic | np.ndarray) else bytes(value)
    else:
        raise TypeError(
            f"argument {name!r} is of type {type(value).__name__}, and the kernel takes a struct; "
            "expected a tuple of its members, a NumPy record or a ctypes.Structure"
        )
    if len(data) != parameter.size and (data or parameter.size > 1):  # an empty struct has a byte
        raise TypeError(
            f"argument {name!r} has {len(data)} bytes, and the kernel's struct has "
            f"{parameter.size}. Check the members' types, and the padding (NumPy's align=True)"
        )
    return data


def _laid_out(parameter: CParameter, members: Member) -> bytes:
    """Two or four numbers of one type may be a vector such as float2, which is aligned as one."""
    layouts = {_bytes_of(members, with_vectors)[0] for with_vectors in (False, True)}
    fitting = [data for data in layouts if len(data) == parameter.size]
    if len(fitting) > 1:
        raise TypeError(
            f"the layout of argument {parameter.name!r} depends on whether a nested tuple is a "
            "vector such as float2; pass a NumPy record that has the members' offsets"
        )
    return fitting[0] if fitting else min(layouts, key=len)


def _bytes_of(member: Member, with_vectors: bool) -> tuple[bytes, int]:
    """C's layout, in which each number is aligned to its size. Gives the alignment too."""
    if not isinstance(member, list):
        return member.tobytes(), member.dtype.alignment
    data, alignment = b"", 1
    for part in member:
        own, own_alignment = _bytes_of(part, with_vectors)
        data += bytes(-len(data) % own_alignment) + own
        alignment = max(alignment, own_alignment)
    types = {getattr(part, "dtype", None) for part in member}
    if with_vectors and len(member) in (2, 4) and len(types) == 1 and None not in types:
        alignment = min(len(data), 16)
    return data + bytes(-len(data) % alignment), alignment


def _member(name: str, value: Any, memory: Memory) -> Member:
    if isinstance(value, tuple):
        fields = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
        return [_member(f"{name}.{field}", member, memory) for field, member in fields]
    if isinstance(value, np.generic | bool):
        return np.array(value)
    if value is None:
        return np.zeros((), _POINTER)
    if (array := host_array(name, value)) is not None:
        return _pointer_to(name, array, memory)
    raise TypeError(
        f"member {name!r} is of type {type(value).__name__}, which has no size in C; "
        "expected an array, a tuple, or a NumPy number such as np.int32(7) or np.float32(0.5)"
    )
