"""Python values as the bytes of a C function's parameters: pointers, numbers and structs."""

import ctypes
import re
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refnet.emulator.frontends.host_arrays import host_array
from refnet.emulator.ptx.program import Parameter
from refnet.emulator.runtime.memory import Memory

_POINTER = np.dtype(np.uint64)

Member: TypeAlias = "np.ndarray | list[Member]"  # of a struct: a number, or a struct in turn


class CParameter(NamedTuple):
    """A pointer, a number or a struct. PTX alone does not tell a pointer from a 64-bit integer."""

    name: str
    size: int
    is_pointer: bool = False
    pointee: np.dtype | None = None  # None if it may point to anything
    vector_length: int = 1  # 4 for a float4*, whose pointee is float32
    integer: np.dtype | None = None  # the type that an integer is passed as, if it takes one
    real: np.dtype | None = None  # the type that a float is passed as, if it takes one
    is_lenient: bool = False  # for PTX, which declares a signed int as unsigned, for example


def as_declared(parameter: Parameter) -> CParameter:
    """All that PTX itself says of a parameter."""
    name, size, type_name = parameter
    name = re.sub(r".*_param_(\d+)$", r"parameter \1", name)
    kind, is_scalar = type_name[0], type_name[1:] == str(8 * size)
    if not is_scalar:
        return CParameter(name, size, is_lenient=True)
    return CParameter(
        name,
        size,
        is_pointer=size == 8 and kind != "f",
        integer=None if kind == "f" else np.dtype(f"u{size}"),
        real=np.dtype(f"f{size}") if kind in "fb" and size > 1 else None,
        is_lenient=True,
    )


def typed(
    parameter: CParameter, dtype: np.dtype | None, is_pointer: bool = False, length: int = 1
) -> CParameter:
    """The parameter as a number or a pointer of that type. None stands for void or a struct."""
    name, size = parameter.name, parameter.size
    if is_pointer:
        return CParameter(name, size, is_pointer=True, pointee=dtype, vector_length=length)
    if dtype is not None and dtype.kind in "biu":
        return CParameter(name, size, integer=dtype)
    return CParameter(name, size, real=dtype)


def lenient(known: CParameter, declared: CParameter) -> CParameter:
    """As in PTX, an address may be an integer or an array, and an integer may have either sign."""
    if known.real is not None:
        return known._replace(is_lenient=True)
    if known.is_lenient:
        return known
    pointee, length = known.pointee, known.vector_length
    return declared._replace(name=known.name, pointee=pointee, vector_length=length, real=None)


def marshal(parameter: CParameter, value: Any, memory: Memory) -> bytes:
    name = parameter.name
    if parameter.is_pointer:
        if value is None:
            return bytes(parameter.size)
        if (array := host_array(name, value)) is not None:
            _check_elements(parameter, array.dtype)
            return _pointer_to(name, array, memory).tobytes()
    is_number = isinstance(value, Real | np.bool_) or type(value).__name__ == "bfloat16"
    is_bits = isinstance(value, np.integer) or not is_number
    if parameter.is_lenient and parameter.size == 2 and parameter.integer is None and is_bits:
        return _struct(parameter, value, memory)  # PTX declares a __half as a struct.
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
    declared, length = parameter.pointee, parameter.vector_length
    if declared is None or _fits(declared, given):
        return
    if (length > 1 or parameter.is_lenient) and _fits_vector(declared, length, given):
        return
    if parameter.is_lenient and length > 1 and given.itemsize <= declared.itemsize:
        return  # Kernels move narrower data, such as float16, as float4.
    pointee = f"vectors of {length} {declared}" if length > 1 else declared
    raise TypeError(
        f"argument {parameter.name!r} is an array of {given}, and the kernel takes a pointer "
        f"to {pointee}. Convert it with astype, or reinterpret it with view"
    )


def _fits(declared: np.dtype, given: np.dtype) -> bool:
    """Bytes may be anything, and an unsigned integer may hold the bits of any type of its size."""
    if declared == given or _is_byte(declared):
        return True
    holds_bits = declared.kind == "u" or (declared.itemsize <= 2 and given.kind in "iu")
    differs_in_sign = {declared.kind, given.kind} == {"i", "u"}
    return declared.itemsize == given.itemsize and (holds_bits or differs_in_sign)


def _fits_vector(element: np.dtype, length: int, given: np.dtype) -> bool:
    """What else an array of vectors may be passed as, besides an array of their elements."""
    is_integer = given.kind in "iu"
    if element.kind in "iu" and element.itemsize >= 4 and length in (2, 4):
        # Kernels move data of any type as int4 and its like. Wider integers, though, are nearly
        # always NumPy's default, int64, passed by mistake.
        return not (is_integer and given.itemsize > element.itemsize)
    if given.names:  # One field is enough, since a float4 often carries an index as its fourth.
        return any(_fits(element, number) for number in _numbers_in(given))
    if given.kind == "c":
        return np.finfo(given).dtype == element
    # Two halves, for example, are often stored as one uint32.
    is_packed = is_integer and element.itemsize <= 2 and given.itemsize == length * element.itemsize
    return is_packed or _is_byte(given) or given.type is np.void


def _is_byte(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 1


def _numbers_in(dtype: np.dtype) -> list[np.dtype]:
    """The types of the numbers in a record, however deeply they are nested."""
    if dtype.names:
        return [number for name in dtype.names for number in _numbers_in(dtype[name].base)]
    return [np.finfo(dtype).dtype if dtype.kind == "c" else dtype]


def _integer(parameter: CParameter, value: int, dtype: np.dtype) -> bytes:
    bits = 8 * dtype.itemsize
    low = -(2 ** (bits - 1)) if dtype.kind == "i" or parameter.is_lenient else 0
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
