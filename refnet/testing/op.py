"""Any operation, from its formula: a layer that computes it, and the spec that describes it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from refnet._util.dtypes import dtype_named
from refnet.testing.cases.formulas import formula_inputs
from refnet.testing.cases.shapes import DTYPES, check_inputs, parse_shapes
from refnet.testing.choices import CHOICES
from refnet.testing.conventions import TAILS
from refnet.testing.listing import request_for
from refnet.testing.numerics.passes import input_gradient, named_outputs
from refnet.testing.numerics.precision import is_float, name_of_type, rounded
from refnet.testing.numerics.tensors import to_host
from refnet.testing.numerics.tracing.formula import Formula
from refnet.testing.numerics.tracing.layer import TracedLayer, on_host
from refnet.testing.numerics.tracking.duck_array import plain
from refnet.testing.sizes import Rule
from refnet.testing.spec import Outputs, Spec

Function = Callable[..., Any]


class Op(TracedLayer):
    """An operation that refnet does not have, for `check_implementation` and the other checks.

        swiglu = Op(lambda a, b: a / (1 + np.exp(-a)) * b, shapes="... n, ... n")

    `reference(*inputs)` gets float64 arrays, and returns an array or a tuple of them. With
    framework="torch" it is a PyTorch function or module.

    `shapes` has a word or a number for each axis, and a comma between inputs; the same word is the
    same size. An axis may be a sum or a product, as in 2*half, and "..." is any leading axes. After
    a colon, an input may be "positive", "0 to 1", an "index below SIZE", "offsets to SIZE" or a
    "permutation"; and "sorted", of a dtype such as "int8", or "constant", with no gradient.

    `backward(dy, *inputs)` returns a gradient for each input. Without it refnet derives them.
    `sizes` restricts some sizes, as it does for `list_cases`. `returns` gives the outputs' dtypes,
    with None for the check's own. `generate(rng, ...)` takes any sizes by name, and returns the
    inputs, with None for those that refnet should draw.
    """

    def __init__(
        self,
        reference: Function,
        shapes: str,
        backward: Function | None = None,
        *,
        sizes: Mapping[str, Rule] | None = None,
        framework: str = "numpy",
        returns: Any = None,
        generate: Function | None = None,
    ) -> None:
        if not isinstance(shapes, str):
            raise TypeError(f'Op: shapes is {shapes!r}; expected a string, such as "rows n, n"')
        self.shapes, self.sizes, self.reference = shapes, sizes or {}, reference
        arguments = parse_shapes(shapes)
        formula, params = _formula("reference", reference, framework, len(arguments))
        count = 1 + len(arguments) + len(params)
        given = None if backward is None else _formula("backward", backward, framework, count)[0]
        super().__init__(formula, given, [argument.has_gradient for argument in arguments])
        self.params = params

        name = getattr(formula.function, "__name__", "")
        gradients = {input_gradient(i): a.dtype for i, a in enumerate(arguments) if a.has_gradient}
        self._returns = _returned_types(returns)
        dtypes = named_outputs(self._returns) | gradients
        self._spec = Spec(
            name=name if name.isidentifier() else "the Op",
            targets=[i for i, argument in enumerate(arguments) if not argument.has_gradient],
            inputs=formula_inputs(self, shapes, self.sizes, generate),
            outputs=Outputs(
                dtypes={name: dtype for name, dtype in dtypes.items() if dtype is not None},
                any_wider=True,
                nan_is_undefined=True,
            ),
            conventions=[TAILS, *CHOICES],
        )
        request_for(self, "float32").rules  # noqa: B018 (so that a bad rule raises now)

    def __repr__(self) -> str:
        return f"Op({self._spec.name.replace('the Op', '...')}, shapes={self.shapes!r})"

    def __str__(self) -> str:
        return self._spec.name

    def on(self, device: str, kernels: str | None = None) -> Self:
        """A copy on the "cpu". An Op has no kernels, so "cuda" is an error."""
        if device == "cuda":
            raise ValueError("Op: it has no kernels; give yours to check_implementation")
        return super().on(device, kernels)

    def forward(
        self, *inputs: Any, train: bool = False, seed: int | None = None, **options: Any
    ) -> tuple[Any, Any]:
        """The reference in float64, rounded to the type of the first float input or `returns`."""
        y, cache = super().forward(*self._taken(inputs), **options)
        outputs, stated = named_outputs(y), self._spec.outputs.dtypes
        if self._returns is not None and named_outputs(self._returns).keys() != outputs.keys():
            got = f"a tuple of {len(y)}" if isinstance(y, tuple) else "1 array, and no tuple"
            raise ValueError(f"Op: the reference returns {got}; expected `returns` to be like that")
        if hasattr(self.backend, "tracker"):
            return y, cache
        pairs = zip(self._spec.inputs.arguments, inputs, strict=True)
        floats = [to_host(x) for argument, x in pairs if argument.dtype is None]
        usual = next((x.dtype for x in floats if is_float(x)), np.dtype(np.float64))
        for name, part in outputs.items():
            dtype = stated.get(name, usual if is_float(part) else part.dtype)
            is_exact = usual == np.float64 and dtype.kind not in "biu"
            outputs[name] = part if is_exact else rounded(part, dtype)
        return (*outputs.values(),) if isinstance(y, tuple) else outputs["output"], cache

    def _taken(self, inputs: Sequence[Any]) -> list[Any]:
        arrays = list(map(on_host, inputs))
        check_inputs(self.shapes, arrays)
        taken = []
        for argument, x in zip(self._spec.inputs.arguments, arrays, strict=True):
            if argument.is_float:
                wide = x.astype(np.float64) if isinstance(x, np.ndarray) and x.itemsize == 1 else x
                taken.append(self.backend.asarray(wide, np.float64))
            else:
                taken.append(np.asarray(plain(x), bool if argument.dtype == bool else np.int64))
        return taken


def _formula(
    role: str, function: Any, framework: str, count: int
) -> tuple[Formula, dict[str, np.ndarray]]:
    """The function in NumPy, and the parameters that it takes after `count` other arguments."""
    if not callable(function):
        raise TypeError(f"Op: {role} is {function!r}; expected a function")
    params: dict[str, np.ndarray] = {}
    if framework == "torch":
        from refnet.testing.numerics.lowering import lowered

        function, params = lowered(function)
    elif framework != "numpy":
        raise ValueError(f"Op: framework is {framework!r}; expected 'numpy' or 'torch'")
    try:
        inspect.signature(function).bind(*range(count + len(params)))
    except TypeError as error:
        arguments = f"{count} argument{'s' * (count != 1)}"
        raise TypeError(
            f"Op: `shapes` means that the {role} gets {arguments}, but: {error}"
        ) from None
    except ValueError:
        pass  # A ufunc has no signature.
    return Formula(role, function), params


def _returned_types(returns: Any) -> Any:
    if isinstance(returns, tuple | list):
        return tuple(map(_returned_types, returns))
    if returns is not None and name_of_type(returns) not in DTYPES:
        raise TypeError(f"Op: returns has {returns!r}; expected None or one of {', '.join(DTYPES)}")
    return None if returns is None else dtype_named(name_of_type(returns))
