"""Which bytes of each array a launch reads, writes and updates, for the check of streams."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.emulator.machine.heap import allocate
from refnet.emulator.machine.state import Access, Touched, Verb
from refnet.emulator.native.functions import out_of_line
from refnet.emulator.native.operations import (
    each_lane,
    fill,
    first_lane,
    fold,
    lanes_in,
    maximum,
    minimum,
)
from refnet.emulator.native.types import WARP, size_of
from refnet.emulator.native.values import where


@out_of_line
def mark(access: Access) -> None:
    launch, region = access.warp.launch, access.region
    if not region.touched:
        region.touched = allocate(launch, len(Verb) * size_of(Touched))
        if not region.touched:
            return
    touched = region.touched[access.verb]
    if not touched.marks:
        touched.marks, touched.start = allocate(launch, region.size), region.size
        if not touched.marks:
            return

    width, first = access.itemsize * access.count, access.starts[first_lane(access.lanes)]
    if access.is_contiguous:
        fill(touched.marks + first, 1, WARP * width)
    elif access.is_uniform:
        fill(touched.marks + first, 1, width)
    elif width == 4:  # With a constant size, filling is one store and not a call.
        for lane in each_lane(access.lanes):
            fill(touched.marks + access.starts[lane], 1, 4)
    else:
        for lane in each_lane(access.lanes):
            fill(touched.marks + access.starts[lane], 1, width)
    starts = where(lanes_in(access.lanes), access.starts, first)
    touched.start = minimum(touched.start, fold("min", starts))
    touched.end = maximum(touched.end, fold("max", starts) + width)


def ranges_in(region: Any) -> Iterator[tuple[Verb, np.ndarray]]:
    """For each verb, an array with a row for each run of bytes: its start and its end."""
    for verb in Verb if region.touched else ():
        touched = Touched.at(region.touched + verb * size_of(Touched))
        if touched.marks and (size := touched.end - touched.start) > 0:
            buffer = (ctypes.c_bool * size).from_address(touched.marks + touched.start)
            marks = np.frombuffer(buffer, bool)
            edges = np.concatenate([[0], np.flatnonzero(marks[1:] != marks[:-1]) + 1, [size]])
            yield verb, region.data + touched.start + edges.reshape(-1, 2)
