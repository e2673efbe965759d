"""From a warp's addresses to the host's memory.

Every load, store and atomic passes through `locate`, whether or not the sanitizer is on. That is
why no kernel can touch memory that is not its own.
"""

from typing import Any

from refnet.emulator.machine.faults import Kind, fault_in, report
from refnet.emulator.machine.state import Access, Event, Launch, Region, Request, Verb
from refnet.emulator.native.functions import native, out_of_line
from refnet.emulator.native.operations import (
    ALL_LANES,
    fill,
    first_lane,
    has,
    lane_numbers,
    mask_of,
)
from refnet.emulator.native.types import NULL, Lanes, i32, i64, u32, u64
from refnet.emulator.native.values import convert, where
from refnet.emulator.ptx.addresses import NARROW_BITS, NARROW_WINDOWS, WIDE_BITS

MAX_WIDTH = 32  # the bytes that one lane can move at once


def window_of(addresses: Any) -> Any:
    bits = addresses.view(u64)
    return where(bits < 2**32, bits >> NARROW_BITS, NARROW_WINDOWS + (bits >> WIDE_BITS))


@native
def region_in_window(launch: Launch, address: i64) -> Region:
    window = window_of(address)
    return launch.windows[window] if window < launch.window_count else NULL


@native
def locate(access: Access) -> None:
    """Find the array of the first remaining lane, and the other lanes that touch it.

    Nearly always that is all of them.
    """
    lanes, warp = access.remaining, access.warp
    address = access.addresses[first_lane(lanes)]
    region = region_in_window(warp.launch, address)
    is_hosts_address = not region
    if region:
        starts = access.addresses - region.start
    else:
        region = _region_on_host(warp.launch, address)
        if not region:
            return _refuse(access, Kind.NO_ARRAY, 1 << first_lane(lanes), NULL)
        starts = access.addresses - region.host_address
    access.starts = starts
    if region.stride:
        access.starts += (32 * warp.number + lane_numbers(i64)) * region.stride

    # Seen as unsigned, a negative offset is too large as well.
    width = access.itemsize * access.count
    last = region.size - width
    outside = lanes & mask_of(starts.view(u64) > last) if last >= 0 else lanes
    if outside:
        strays = outside & mask_of(window_of(access.addresses) == window_of(address))
        if is_hosts_address:  # Those all share one window, so the others may be in other arrays.
            strays &= 1 << first_lane(lanes)
        if strays:
            return _refuse(access, Kind.OUT_OF_BOUNDS, strays, region)
        lanes &= ~outside
    misaligned = lanes & mask_of((starts + region.start) & (access.alignment - 1) != 0)
    if misaligned:
        return _refuse(access, Kind.MISALIGNED, misaligned, region)
    if access.verb != Verb.READS and not region.is_writable:
        return _refuse(access, Kind.READ_ONLY, lanes, region)
    if not has(access.spaces, region.space):
        return _refuse(access, Kind.WRONG_SPACE, lanes, region)

    access.region, access.lanes, access.remaining = region, lanes, access.remaining & ~lanes
    access.data, access.written = region.data, region.written
    if region.place >= 0:
        access.data = warp.block.memory + region.place
        access.written = warp.block.written + region.place if warp.block.written else NULL
    in_a_row = access.starts == access.starts[0] + lane_numbers(i64) * width
    access.is_contiguous = lanes & mask_of(in_a_row) == ALL_LANES
    access.is_uniform = not lanes & mask_of(access.starts != access.starts[0])


@out_of_line
def _region_on_host(launch: Launch, address: i64) -> Region:
    """The host may have put one of its own pointers into a struct or a table."""
    while True:
        for window in range(NARROW_WINDOWS + 1, launch.window_count, 2):
            region = launch.windows[window]
            if not region:  # Arrays take these windows in order.
                break
            offset = address - region.host_address
            if (offset + region.margin).view(u64) < region.size + 2 * region.margin:
                return region
        if launch.knows_device_arrays:
            return NULL
        launch.knows_device_arrays = True
        launch.host(Request.DEVICE_ARRAYS)


@out_of_line
def _refuse(access: Access, kind: i32, lanes: u32, region: Region) -> None:
    """If the launch goes on, these lanes read zeros, and what they write is dropped."""
    launch, lane = access.warp.launch, first_lane(lanes)
    access.region = region
    fault = fault_in(kind, access, lane)
    fault.detail = access.addresses[lane] if kind == Kind.NO_ARRAY else access.alignment
    report(launch)

    fill(launch.scratch, 0, MAX_WIDTH)
    access.region, access.lanes, access.remaining = NULL, lanes, access.remaining & ~lanes
    access.data, access.written = launch.scratch, NULL
    access.is_contiguous = access.is_uniform = False
    access.starts = convert(0, Lanes[i64])


@native
def announce(access: Access) -> None:
    """Tell the tools of an access that has been made."""
    warp = access.warp
    launch = warp.launch
    if not access.region:
        return
    if launch.profiler:
        launch.profiler(Event.ACCESS, warp, access.step, access.lanes)
    if launch.sanitizer:
        launch.sanitizer(Event.ACCESS, warp, access.step, access.lanes)
