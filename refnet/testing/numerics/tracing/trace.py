"""One run of a user's formula: how its numbers are held, what it costs, and its backward pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refnet.testing.numerics.precision import Precision
from refnet.testing.numerics.tracing import derivatives
from refnet.testing.numerics.tracing.chooser import Chooser
from refnet.testing.numerics.tracking.array import Tracked, stored
from refnet.testing.numerics.tracking.rules import Tracker

CALL_WORK = 3000  # elements that take as long as one call does, whatever its size
CONSTANTS = range(16, 2**18 + 1)  # the numbers that are noted in `Cost.constants`


class OverBudget(MemoryError):
    """The run was stopped, because it would cost more than it may."""


class Cost(NamedTuple):
    """What one run of a formula takes."""

    work: float  # the elements that pass through NumPy's calls
    calls: int
    longest_sum: int
    # Each whole number in the formula that positions are held against, such as a window's length,
    # with the shape of the array that meets it.
    constants: frozenset[tuple[int, tuple[int, ...]]] = frozenset()


class Moved(NamedTuple):
    """A gradient whose elements go to these flat positions of the operand; -1 is nowhere."""

    gradient: Any
    sources: np.ndarray


class Sliced(NamedTuple):
    """The gradient of operand[index], for a basic index."""

    gradient: Any
    where: Any


class Overwritten(NamedTuple):
    """The result's own gradient, but for zeros at this index. It comes last among the operands'."""

    where: Any


@dataclass(eq=False)
class Node:
    """An array that depends on an input, with the functions from its gradient to its operands'."""

    shape: tuple[int, ...]
    operands: Sequence[tuple["Node", Callable[[Any], Any]]] = ()
    is_flat: bool = False  # whether it depends on the inputs only through steps, such as floor


@dataclass
class Trace:
    tracker: Tracker | None = None  # without one, the numbers are plain float64
    is_recording: bool = False
    chooser: Chooser | None = None  # without one, every choice is NumPy's
    nodes: list[Node] = field(default_factory=list)  # in the order in which they were computed
    work: float = 0
    calls: int = 0
    longest_sum: int = 0
    budget: float | None = None  # it is given if the run is made only to find its cost
    constants: set[tuple[int, tuple[int, ...]]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._positions = np.arange(0)
        # Tables such as rotary angles are worked out in 32 bits or more, whatever the data's type.
        self._for_constants = None
        if self.tracker:
            wide = self.tracker.precision.accumulator
            self._for_constants = Tracker(Precision(wide, wide))

    def as_float(self, x: Any, is_constant: bool = False) -> Any:
        """An operand of a floating-point operation, on constants alone or on the data."""
        tracker = self._for_constants if is_constant else self.tracker
        if tracker is None:
            return np.asarray(x, np.float64)
        if isinstance(x, Tracked) and x.dtype.kind in "iu":
            x = Tracked(x.tracker, x.value.astype(np.float64), x.error)
        if isinstance(x, Tracked) and (x.tracker is tracker or x.dtype == bool):
            return x
        pair = x.pair if isinstance(x, Tracked) else (np.asarray(x, np.float64),)
        return stored(Tracked(tracker, *pair), tracker.precision.compute)

    def afford(self, work: float) -> None:
        """Stop the run if this much more work would pass its budget."""
        if self.budget is not None and self.work + work + CALL_WORK * self.calls > self.budget:
            raise OverBudget

    def spend(self, work: float) -> None:
        self.afford(work)
        self.work += work

    def note_constant(self, number: Any, shape: tuple[int, ...]) -> None:
        is_number = isinstance(number, int | float | np.integer | np.floating)
        size = abs(float(number)) if is_number else 0.0
        if size.is_integer() and int(size) in CONSTANTS:
            self.constants.add((int(size), shape))

    def note_gather(self) -> None:
        if self.chooser:
            self.chooser.note_gather()

    def positions(self, shape: tuple[int, ...]) -> np.ndarray:
        """The elements' flat positions, counted from 1. All the steps of a loop share them."""
        if (size := math.prod(shape)) > self._positions.size:
            self._positions = np.arange(1, size + 1)
        return self._positions[:size].reshape(shape)

    def record(
        self,
        y: Any,
        operands: Sequence[tuple[Node | None, Callable[[Any], Any]]],
        work: float | None = None,
    ) -> Node | None:
        """`work` is the size of y, unless it is given."""
        self.calls += 1
        self.spend(y.size if work is None else work)
        sources = [(node, gradient) for node, gradient in operands if node is not None]
        if not (self.is_recording and sources):
            return None
        self.nodes.append(Node(y.shape, sources, all(node.is_flat for node, _ in sources)))
        return self.nodes[-1]

    def gradients(
        self, seeds: Sequence[tuple[Node | None, Any]], inputs: Sequence[Node]
    ) -> list[Any]:
        """Reverse-mode automatic differentiation, from the outputs' gradients to the inputs'."""
        found: dict[Node, Any] = {}
        # The nodes whose gradient no other array shares, so that it may be added to in place.
        buffers: set[Node] = set()

        def zeros(node: Node) -> Any:
            return np.zeros_like(self.as_float(0), shape=node.shape)

        def buffer_of(node: Node) -> Any:
            if node not in buffers:
                buffer = zeros(node)
                buffer[...] = found.get(node, 0)
                found[node] = buffer
                buffers.add(node)
            return found[node]

        def accumulate(node: Node, g: Any) -> None:
            # Parts are added in place, since a loop over time takes a small one in each step.
            is_first = node not in found
            if isinstance(g, Sliced):
                buffer = buffer_of(node)
                buffer[g.where] = g.gradient if is_first else buffer[g.where] + g.gradient
            elif isinstance(g, Moved):
                derivatives.scattered(*g, buffer_of(node).reshape(-1), is_first)
            else:
                found[node] = g if is_first else found[node] + g
                buffers.discard(node)

        def hand_over(node: Node, operand: Node, index: Any) -> None:
            is_first, buffer = operand not in found, buffer_of(node)
            buffer[index] = 0
            accumulate(operand, buffer)
            if is_first:
                buffers.add(operand)

        for output, dy in seeds:
            if output is not None:
                accumulate(output, self.as_float(dy))
        while self.nodes:
            if (node := self.nodes.pop()) in found:
                for operand, gradient in node.operands:
                    if isinstance(part := gradient(found[node]), Overwritten):
                        hand_over(node, operand, part.where)
                    elif part is not None:
                        accumulate(operand, part)
                del found[node]
            node.operands = ()  # which frees the arrays that this step kept
        return [found[node] if node in found else zeros(node) for node in inputs]
