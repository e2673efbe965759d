"""Undefined values: those read from unwritten memory, or shuffled from a lane that is not there.

Correct kernels make such values and drop them, and compilers move loads ahead of the tests that
guard them. So, as in Valgrind's Memcheck (Seward and Nethercote, 2005), a value is followed through
registers and memory, and is a fault only when it decides a branch or an address, or is stored to
global memory.

An undefined value carries its *cause*, a positive integer from which the message can be made.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from refnet.emulator.codegen.operands import Step
from refnet.emulator.ptx.program import NAME, PRED, U32, Instruction
from refnet.emulator.ptx.source_lines import describe
from refnet.emulator.runtime.lanes import WARP, Lanes, lane_bits
from refnet.emulator.runtime.memory import POISON, Access, Region

_PLACE_BITS = 32  # of a cause; the bits above them number the load or shuffle that made it

# Every input of these is an address, or is seen by other threads.
_USES_ALL_INPUTS = (
    *("ld", "ldu", "ldmatrix", "atom", "red", "cp"),
    *("vote", "match", "redux", "bar", "barrier"),
)


class UndefinedValues:
    def __init__(self, lanes: Lanes) -> None:
        self.registers: dict[str, np.ndarray] = {}  # each lane's cause, or 0
        self._lanes = lanes
        self._events: list[tuple[Instruction, np.ndarray, Callable[[int], str]]] = []
        self._stored: dict[Region, np.ndarray] = {}  # the cause for each byte

    # Where they come from

    def new_causes(
        self,
        instruction: Instruction,
        lanes: np.ndarray,
        where: np.ndarray,
        message: Callable[[int], str],
    ) -> np.ndarray:
        """`where` has the shape (..., lanes), and `message` takes a flat index into it."""
        self._events.append((instruction, lanes, message))
        places = np.arange(where.size).reshape(where.shape)
        return np.where(where, (len(self._events) << _PLACE_BITS) + places, 0)

    def load(self, access: Access, instruction: Instruction) -> np.ndarray | None:
        region, bits = access.region, np.dtype(f"u{access.dtype.itemsize}")
        if region.unwritten is None:
            return None
        marks = region.as_items(region.unwritten, bits).take(access.index)
        if not marks.any():
            return None
        unwritten = marks != 0
        if region.space == "global":
            # The host may have written it, which leaves the marks but overwrites the POISON bytes.
            poison = marks * POISON
            unwritten &= (region.view(bits).take(access.index) & poison) == poison
        elif region.space == "local":
            # A struct is copied along with its unwritten padding, so a partly written item passes.
            unwritten = np.bitwise_count(marks) == bits.itemsize
        if not unwritten.any():
            return None

        verb, offsets = access.verb, access.offsets

        def message(place: int) -> str:
            item, at = divmod(place, len(offsets))
            element = region.element(offsets[at] + item * bits.itemsize, bits.itemsize)
            return f"{verb} {element}, which nothing has written"

        causes = self.new_causes(instruction, access.lanes, unwritten, message)
        if region in self._stored:
            earlier = self._stored[region].reshape(-1, bits.itemsize)[access.index].max(axis=-1)
            causes = np.where(unwritten & (earlier != 0), earlier, causes)
        return causes

    def shuffle(self, instruction: Instruction, members: np.ndarray, source: np.ndarray) -> None:
        """Each lane receives the value of the lane `source` of its warp, defined or not."""
        lanes = self._lanes
        causes = self.registers.get(instruction.operands[1])
        if causes is not None:
            causes = causes[lanes.all - lanes.all % WARP + source]
        if len(lanes.running) < len(lanes.all) or (~members).any():
            is_member = (members >> source) & 1 == 1
            missing = lanes.mask & ~(is_member & ((lane_bits(lanes.mask) >> source) & 1 == 1))
            if missing.any():
                compact = source.astype(np.int8)

                def message(lane: int) -> str:
                    why = "has exited or never ran" if is_member[lane] else "is outside its mask"
                    return f"shuffles from lane {compact[lane]}, which {why}"

                new = self.new_causes(instruction, lanes.all, missing, message)
                causes = new if causes is None else np.where(missing, new, causes)
        for target, own in zip(instruction.outputs, (causes, None), strict=False):
            self._set(target, own, lanes.mask)

    # Where they go

    def mark(self, registers: list[str], causes: np.ndarray) -> None:
        for register, own in zip(registers, causes, strict=True):
            self._set(register, self._lanes.scatter(own), self._lanes.mask)

    def of_running(self, registers: list[str]) -> np.ndarray | None:
        if self.registers.keys().isdisjoint(registers):
            return None
        causes = np.array([self._of(register)[self._lanes.running] for register in registers])
        return causes if causes.any() else None

    def store(self, access: Access, instruction: Instruction, causes: np.ndarray) -> None:
        region, size = access.region, access.dtype.itemsize
        if size == 1 < (region.itemsize or 1):
            return  # single bytes of a larger element are how a struct's padding is copied
        if region.space == "global" or region.unwritten is None:
            return self.check(causes, instruction)
        if region not in self._stored:
            self._stored[region] = np.zeros(len(region.data), np.int64)
        self._stored[region].reshape(-1, size)[access.index] = causes[..., None]
        region.unwritten.reshape(-1, size)[access.index] = causes[..., None] != 0

    def follow(self, instruction: Instruction, step: Step) -> None:
        """Execute an instruction while some register is undefined."""
        lanes, opcode, names = self._lanes, instruction.opcode, self.registers.keys()
        if names.isdisjoint(instruction.inputs) and names.isdisjoint(instruction.outputs):
            return step(lanes)

        mask = lanes.mask
        if instruction.guard:
            self.check_branch(instruction)
            mask = mask & self._predicate(instruction.guard)
        causes = None
        if opcode in _USES_ALL_INPUTS:
            self.check(self._any_of(instruction.inputs)[mask], instruction)
        elif opcode in ("st", "shfl"):  # which pass their value on, and use the other operands
            others = instruction.operands[:1] if opcode == "st" else instruction.operands[2:]
            self.check(self._any_of(NAME.findall(" ".join(others)))[mask], instruction)
            return step(lanes)
        elif opcode == "mma":
            return self._multiply(instruction, step)
        else:
            causes = self._result_of(instruction)
        for target in instruction.outputs:
            self._set(target, causes, mask)
        step(lanes)

    def _result_of(self, instruction: Instruction) -> np.ndarray:
        """A result is undefined if an operand is, unless another operand decides it alone."""
        causes, operands = self._any_of(instruction.inputs), instruction.operands[1:]
        if instruction.opcode == "selp":
            a, b, choice = map(self._of, operands)
            return np.where(choice, choice, np.where(self._predicate(operands[2]), a, b))
        logic = {"and", "or"}.intersection((instruction.opcode, *instruction.modifiers))
        if logic and (instruction.opcode == "setp" or "pred" in instruction.modifiers):
            for operand in operands[-1:] if instruction.opcode == "setp" else operands:
                decides = self._predicate(operand) == ("or" in logic)
                causes = np.where(decides & (self._of(operand) == 0), 0, causes)
        return causes

    def _multiply(self, instruction: Instruction, step: Step) -> None:
        """For mma. Unwritten memory holds NaN, so the results that depend on it are NaN too."""
        lanes = self._lanes
        in_warp = self._any_of(instruction.inputs).reshape(-1, WARP).max(axis=1).repeat(WARP)
        step(lanes)
        result_type = next((m for m in instruction.modifiers if m in ("f16", "f32", "f64")), "f32")
        for target in instruction.outputs:
            bits = lanes.of_all(lanes.read(target, np.dtype("u8") if result_type == "f64" else U32))
            is_nan = np.isnan(bits.view(f"f{int(result_type[1:]) // 8}"))
            self._set(target, in_warp * is_nan.reshape(len(bits), -1).any(axis=1), lanes.mask)

    # Where they are a fault

    def check_branch(self, instruction: Instruction) -> None:
        if instruction.guard and instruction.guard.lstrip("!") in self.registers:
            self.check(self._of(instruction.guard)[self._lanes.running], instruction)

    def check(self, causes: np.ndarray | None, use: Instruction) -> None:
        if causes is None or not causes.any():
            return
        event, place = divmod(int(causes[causes != 0].min()), 2**_PLACE_BITS)
        instruction, lanes, message = self._events[event - 1]
        later = f"; the value is used at {describe(use.origin)}" * (
            use.origin != instruction.origin
        )
        raise self._lanes.error(instruction, lanes[place % len(lanes)], message(place) + later)

    def _of(self, register: str) -> np.ndarray:
        causes = self.registers.get(register.lstrip("!"))
        return np.zeros(len(self._lanes.all), np.int64) if causes is None else causes

    def _any_of(self, registers: list[str]) -> np.ndarray:
        found = [self.registers[name] for name in registers if name in self.registers]
        return reduce(np.maximum, found) if found else self._of("")

    def _predicate(self, operand: str) -> np.ndarray:
        if not NAME.search(operand):  # a literal
            return np.array([operand != "0"])
        return self._lanes.read(operand.lstrip("!"), PRED) ^ operand.startswith("!")

    def _set(self, register: str, causes: np.ndarray | None, mask: np.ndarray) -> None:
        if causes is None and register not in self.registers:
            return
        causes = np.where(mask, 0 if causes is None else causes, self._of(register))
        if causes.any():
            self.registers[register] = causes
        else:
            self.registers.pop(register, None)
