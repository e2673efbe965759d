"""Attaching the sanitizer to a launch."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from refnet.emulator.codegen.tables import ThreadedCode
from refnet.emulator.native.loading import address_of
from refnet.emulator.ptx.addresses import ALIGNMENT, window_of
from refnet.emulator.ptx.dataflow import ANYWHERE
from refnet.emulator.ptx.program import Program
from refnet.emulator.tools.sanitizer.observer import observe
from refnet.emulator.tools.sanitizer.roles import Roles, beyond_barriers
from refnet.emulator.tools.sanitizer.state import Action, Checks, Entry, Flow, Shadow


class SanitizedCode:
    """A kernel's threaded code, with the steps marked that the sanitizer has to watch."""

    def __init__(self, program: Program, code: ThreadedCode, replicates_loads: bool) -> None:
        has_polling_loop = any(block.closes_polling_loop for block in code.blocks)
        roles, self._code = Roles(program, has_polling_loop), code
        table = self._roles = roles.table(code.plans)
        barriers, beyond = beyond_barriers(code.blocks)
        table["barrier"][code.basic_blocks["first_step"][barriers]] = range(len(barriers))
        size = len(barriers) // 8 + 1
        self._beyond = np.frombuffer(
            b"".join(bits.to_bytes(size, "little") for bits in beyond), np.uint8
        )

        self._is_watched = (table["action"] != Action.NONE) | table["has_mask"]
        self._is_watched |= table["flow"] == Flow.DIVIDES
        self._steps = cache(self._watched_steps)
        orders = np.isin(table["action"], (Action.FENCES, Action.ARRIVES)) | table["releases"]
        self._checks = Checks.new(
            roles=table.ctypes.data,
            beyond=self._beyond.ctypes.data,
            beyond_bytes=size,
            has_handoffs=bool(orders.any()),
            has_flags=bool(roles.polled),
            replicates_loads=replicates_loads,
            time=1,
        )
        writers = (i for i in program.instructions if i.opcode in ("st", "atom", "red"))
        self._written = roles.dataflow.targets(
            i for i in writers if {"shared", "local", "param"}.isdisjoint(i.modifiers)
        )

    def _watched_steps(self, cc: tuple[int, int]) -> np.ndarray:
        steps = self._code.steps(cc).copy()
        steps["is_watched"] = self._is_watched
        if self._checks.replicates_loads:  # A store's check then looks at every warp's guard.
            steps["ends_turn"][:-1] |= self._roles["flow"][1:] == Flow.STORES
        return steps

    def attach(
        self,
        launch: Any,
        cc: tuple[int, int],
        parameters: Mapping[str, bytes],
        arrays: Sequence[Any],
    ) -> object:
        """The caller has to keep the result until the launch has ended."""
        checks = Checks.ctype().from_buffer_copy(self._checks)
        checks.slice_bits = (max(launch.shared_bytes - 1, 0) // 64).bit_length()
        checks.entry = ctypes.addressof(entry := Entry.new())
        launch.steps = (steps := self._steps(cc)).ctypes.data
        launch.sanitizer, launch.sanitizer_state = address_of(observe), ctypes.addressof(checks)

        # No read of an array can race unless the kernel may write it, and most arrays are only
        # read.
        pointers = {
            int.from_bytes(value[start : start + 8], "little")
            for name, value in parameters.items()
            if name in self._written
            for start in range(0, len(value) - 7, 8)
        }
        shadows = []
        for group in _overlapping(arrays):
            low = group[0].data - group[0].start % ALIGNMENT
            high = max(array.data + array.size for array in group)
            is_named = any(_leads_to(pointer, array) for pointer in pointers for array in group)
            is_target = is_named or ANYWHERE in self._written or group[0].is_variable
            may_be_written = is_target and any(array.is_writable for array in group)
            shadows.append(Shadow.new(size=high - low, may_be_written=may_be_written))
            for array in group:
                array.shadow, array.shadow_start = ctypes.addressof(shadows[-1]), array.data - low
        return self, steps, checks, entry, shadows


def _leads_to(pointer: int, array: Any) -> bool:
    is_hosts = -array.margin <= pointer - array.host_address <= array.size + array.margin
    return is_hosts or window_of(pointer) == window_of(array.start)


def _overlapping(arrays: Sequence[Any]) -> Iterator[list[Any]]:
    """Arguments that share memory, as in an in-place call, must share their histories."""
    group: list[Any] = []
    end = 0
    for array in sorted(arrays, key=lambda array: array.data):
        if group and array.data >= end:
            yield group
            group = []
        group.append(array)
        end = max(end, array.data + array.size)
    if group:
        yield group
