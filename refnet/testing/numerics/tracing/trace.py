"""One run of a user's formula: how its numbers are held, what it costs, and its backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refnet.testing.numerics.precision import Precision
from refnet.testing.numerics.tracing import derivatives
from refnet.testing.numerics.tracking.array import Tracked, stored
from refnet.testing.numerics.tracking.duck_array import plain
from refnet.testing.numerics.tracking.rules import Tracker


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


@dataclass(eq=False)
class Node:
    """An array that depends on an input, with the functions from its gradient to its operands'."""

    shape: tuple[int, ...]
    operands: Sequence[tuple["Node", Callable[[Any], Any]]] = ()


@dataclass
class Trace:
    tracker: Tracker | None = None  # without one, the numbers are plain float64
    is_recording: bool = False
    nodes: list[Node] = field(default_factory=list)  # in the order in which they were computed
    work: float = 0
    calls: int = 0
    longest_sum: int = 0

    def __post_init__(self) -> None:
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

    def record(
        self, y: Any, operands: Sequence[tuple[Node | None, Callable[[Any], Any]]]
    ) -> Node | None:
        self.work += np.size(plain(y))
        self.calls += 1
        sources = [(node, gradient) for node, gradient in operands if node is not None]
        if not (self.is_recording and sources):
            return None
        self.nodes.append(Node(np.shape(plain(y)), sources))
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

        def accumulate(node: Node, g: Any) -> None:
            if not isinstance(g, Moved):
                found[node] = found[node] + g if node in found else g
                buffers.discard(node)
                return
            # In place, since a loop over time takes one small slice of its input in each step.
            is_first = node not in found
            if node not in buffers:
                buffer = zeros(node)
                buffer[...] = found.get(node, 0)
                found[node] = buffer
                buffers.add(node)
            derivatives.scattered(*g, found[node].reshape(-1), is_first)

        for output, dy in seeds:
            if output is not None:
                accumulate(output, self.as_float(dy))
        while self.nodes:
            if (node := self.nodes.pop()) in found:
                g = found.pop(node)
                for operand, gradient in node.operands:
                    if (part := gradient(g)) is not None:
                        accumulate(operand, part)
            node.operands = ()  # which frees the arrays that this step kept
        return [found[node] if node in found else zeros(node) for node in inputs]
