"""Passing arguments to a kernel as Numba does: each becomes one or more PTX parameters."""

import operator
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from refnet.compiler.availability import numba_module
from refnet.emulator.frontends.host_arrays import host_array
from refnet.emulator.runtime.memory import Memory

ToArray = Callable[[Any], np.ndarray]  # the memory in which the kernel is to find an argument


def on_host(name: str, value: Any) -> Any:
    """An argument of `emulate`, with every kind of array in it seen as NumPy's."""
    if isinstance(value, int | float | complex | np.generic | Enum):
        return value
    if isinstance(value, tuple):
        items = [on_host(f"{name}[{position}]", item) for position, item in enumerate(value)]
        return getattr(value, "_make", tuple)(items)  # a named tuple keeps its type
    if (array := host_array(name, value)) is None:
        raise TypeError(
            f"emulate: argument {name!r} is a {type(value).__name__}; "
            "expected an array, a record, a number, or a tuple of those"
        )
    return array


def marshal(
    name: str, type_: Any, value: Any, to_array: ToArray, memory: Memory
) -> Iterator[bytes]:
    """The PTX parameters that stand for a value of one of Numba's types."""
    types = numba_module("core.types")
    if isinstance(type_, types.Array):
        array = to_array(value)
        if array.ndim != type_.ndim:
            raise TypeError(f"argument {name!r} has {array.ndim} axes; expected {type_}")
        address = memory.add_argument(repr(name), array)
        fields = (0, 0, array.size, array.itemsize, address, *array.shape, *array.strides)
        yield from (_integer(field, 64) for field in fields)
    elif isinstance(type_, types.Integer):
        yield _integer(operator.index(value), type_.bitwidth)
    elif isinstance(type_, types.Float):
        yield np.array(value, type_.name).tobytes()
    elif isinstance(type_, types.Boolean):
        yield bytes([bool(value)])
    elif isinstance(type_, types.BaseTuple):
        for position, item in enumerate(zip(type_, value, strict=True)):
            yield from marshal(f"{name}[{position}]", *item, to_array, memory)
    elif isinstance(type_, types.Complex):
        for part in (value.real, value.imag):
            yield from marshal(name, type_.underlying_float, part, to_array, memory)
    elif isinstance(type_, types.NPDatetime | types.NPTimedelta):
        yield value.tobytes()
    elif isinstance(type_, types.EnumMember):
        yield from marshal(name, type_.dtype, value.value, to_array, memory)
    elif isinstance(type_, types.CPointer) and not value:
        yield _integer(0, 64)
    elif isinstance(type_, types.Record | types.CPointer):
        yield _integer(memory.add_argument(repr(name), to_array(value)), 64)
    else:
        raise NotImplementedError(type_, value)  # as Numba does


def _integer(value: int, bits: int) -> bytes:
    return (value % 2**bits).to_bytes(bits // 8, "little")
