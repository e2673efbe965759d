"""Any operation, from its formula."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from refnet.testing.cases.ops import op_cases, size_spec
from refnet.testing.cases.shapes import check_inputs, parse_shapes
from refnet.testing.conventions import TAILS
from refnet.testing.numerics.passes import map_outputs
from refnet.testing.numerics.precision import is_float, rounded
from refnet.testing.numerics.tensors import to_host
from refnet.testing.numerics.tracing.formula import Formula
from refnet.testing.numerics.tracing.layer import TracedLayer, on_host
from refnet.testing.numerics.tracking.duck_array import plain
from refnet.testing.sizes import Rule, Rules
from refnet.testing.spec import Spec


class Op(TracedLayer):
    """An operation that refnet does not have, for `check_implementation` and the other checks.

        swiglu = Op(lambda a, b: a / (1 + np.exp(-a)) * b, shapes="rows n, rows n")

    `reference(*inputs)` gets float64 arrays, and returns an array or a tuple of them. `shapes` has
    a word or a number for each axis, and a comma between inputs; the same word is the same size. An
    axis may be a product, as in 2*half. After a colon, an input may be "positive", "0 to 1", an
    "index below SIZE", "bool", or "constant", which is a float with no gradient.

    `backward(dy, *inputs)` returns a gradient for each input. Without it refnet derives them.
    `sizes` restricts some sizes, as it does for `list_cases`.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        shapes: str,
        backward: Callable[..., Any] | None = None,
        *,
        sizes: Mapping[str, Rule] | None = None,
    ) -> None:
        self.shapes, self.sizes, self._arguments = shapes, sizes or {}, parse_shapes(shapes)
        self.reference = reference
        super().__init__(
            _formula("reference", reference, len(self._arguments)),
            backward and _formula("backward", backward, len(self._arguments) + 1),
            [argument.has_gradient for argument in self._arguments],
        )
        name = getattr(reference, "__name__", "")
        self._spec = Spec(
            name=name if name.isidentifier() else "the Op",
            targets=[i for i, argument in enumerate(self._arguments) if not argument.has_gradient],
            cases=partial(op_cases, self._arguments),
            sizes=(spec := size_spec(self._arguments, self._cost, self.sizes)),
            any_wider_result=True,
            conventions=[TAILS],
        )
        Rules(self, spec.sizes, self.sizes)  # for its errors

    def __repr__(self) -> str:
        return f"Op({self._spec.name.replace('the Op', '...')}, shapes={self.shapes!r})"

    def __str__(self) -> str:
        return self._spec.name

    def on(self, device: str, kernels: str | None = None) -> Self:
        """A copy on the "cpu". An Op has no kernels, so "cuda" is an error."""
        if device == "cuda":
            raise ValueError("Op: it has no kernels; give yours to check_implementation")
        return super().on(device, kernels)

    def forward(self, *inputs: Any, **options: Any) -> tuple[Any, Any]:
        """The reference in float64, rounded to the type of the first float input."""
        y, cache = super().forward(*self._taken(inputs), **options)
        if hasattr(self.backend, "tracker"):
            return y, cache
        dtypes = [x.dtype for x in map(to_host, inputs) if is_float(x)] or [np.dtype(np.float64)]
        return map_outputs(lambda x: rounded(x, dtypes[0]) if is_float(x) else x, y), cache

    def _cost(self, inputs: list[np.ndarray]) -> tuple[float, int]:
        cost = self.cost(inputs, 6e6)
        return cost.work + 3000 * cost.calls, cost.longest_sum

    def _taken(self, inputs: tuple[Any, ...]) -> list[Any]:
        arrays = list(map(on_host, inputs))
        check_inputs(self.shapes, self._arguments, arrays)
        taken = []
        for argument, x in zip(self._arguments, arrays, strict=True):
            if argument.is_float:
                taken.append(self.backend.asarray(x, np.float64))
            else:
                taken.append(np.asarray(plain(x), bool if argument.is_bool else np.int64))
        return taken


def _formula(role: str, function: Any, count: int) -> Formula:
    if not callable(function):
        raise TypeError(f"Op: {role} is {function!r}; expected a function")
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        arguments = f"{count} argument{'s' * (count != 1)}"
        raise TypeError(
            f"Op: `shapes` means that the {role} gets {arguments}, but: {error}"
        ) from None
    except ValueError:
        pass  # a ufunc has no signature
    return Formula(role, function)
