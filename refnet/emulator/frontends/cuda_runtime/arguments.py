"""A call's arguments come as 64-bit words. The annotations of its function say what they are.

int                 a pointer or a size_t
Int                 an int or an enum, whose word holds anything in its upper half
str                 a const char*
Dim3                a dim3, which takes two words on both x86-64 and ARM64
Stream, Event       a handle
c_int and the like  a pointer to where the function stores a result
"""

import ctypes
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NewType

from refnet.emulator.frontends.cuda_runtime.errors import Mistake
from refnet.emulator.frontends.cuda_runtime.state import thread
from refnet.emulator.frontends.device import streams
from refnet.emulator.frontends.device.streams import Event, Stream
from refnet.emulator.runtime.limits import Dim3

Int = NewType("Int", int)

MAX_WORDS = 10


def arguments_of(function: Callable[..., Any], words: list[int]) -> list[Any]:
    remaining = iter(words)
    return [_take(type_, remaining) for type_ in _types_of(function)]


@cache
def _types_of(function: Callable[..., Any]) -> list[Any]:
    return [parameter.annotation for parameter in inspect.signature(function).parameters.values()]


def _take(type_: Any, words: Iterator[int]) -> Any:
    word = next(words)
    if type_ is int:
        return word
    if type_ is Int:
        return ctypes.c_int(word).value
    if type_ is str:
        return ctypes.string_at(word).decode()
    if type_ is Dim3:
        return word % 2**32, word >> 32, next(words) % 2**32
    if type_ is Stream:
        return stream_of(word)
    if type_ is Event:
        return streams.event_of(word) or _no_such("event")
    if not word:
        raise Mistake("is given a null pointer for its result")
    return type_.from_address(word)


def stream_of(handle: int = 0) -> Stream:
    return streams.stream_of(handle or thread().default_stream) or _no_such("stream")


def _no_such(what: str) -> Any:
    problem = f"is given the handle of no {what}. It was never created, or has been destroyed"
    raise Mistake(problem, "InvalidResourceHandle")
