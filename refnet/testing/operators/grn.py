from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from refnet.core.checks import Shape
from refnet.layers.elu import ELU
from refnet.layers.grn import GatedResidualNetwork
from refnet.testing.cases.families import composite_rows
from refnet.testing.cases.request import CaseInputs, CaseRequest, from_axis
from refnet.testing.operators import glu, linear
from refnet.testing.spec import Benchmark, Docs, Example, Spec


def parameter_count(options: Any) -> float:
    inputs, hidden, outputs = options.input_dim, options.hidden_dim, options.output_dim
    skip = 0 if inputs == outputs else inputs * outputs
    return hidden * (inputs + (options.context_dim or 0) + outputs) + 2 * outputs * outputs + skip


def examples(rows: int, cols: int) -> Iterator[Example]:
    plain = {"input_dim": 5, "hidden_dim": 7, "output_dim": 5, "activation": "relu"}
    yield Example("plain", [(2, rows, 5)], plain)
    sizes = {"input_dim": 5, "hidden_dim": 6, "output_dim": 8, "context_dim": 3}
    options = {**sizes, "dropout": 0.25, "affine": True}
    yield Example("skip, context", [(2, rows, 5), (2, 3)], options)


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    """The width stays the same unless the options change it, so that `skip` is always absent."""
    axis, context_dim, hidden_dim = map(request.option, ("axis", "context_dim", "hidden_dim"))
    width = request.option("input_dim") or request.option("output_dim")
    for kind, rng, x in composite_rows(request, width):
        request.check_fits(kind, *x.shape[:-1], max(context_dim or 0, hidden_dim or 0))
        n, x = x.shape[-1], from_axis(x, axis)
        inputs: tuple[np.ndarray, ...] = (x,)
        if context_dim:
            batch = x.shape[:axis][:1]
            inputs += (rng.normal(size=(*batch, context_dim)),)
        yield CaseInputs(kind, n, inputs, {"input_dim": n, "hidden_dim": n + 2, "output_dim": n})


def in_torch(
    torch: Any, layer: GatedResidualNetwork, params: dict[str, Any], x: Any, context: Any = None
) -> Any:
    functional, dense = torch.nn.functional, partial(linear.child_in_torch, torch, params)
    hidden = dense("fc1.", x)
    if context is not None:
        hidden = hidden + dense("context.", context)[:, None]
    hidden = (functional.elu if isinstance(layer.activation, ELU) else functional.relu)(hidden)
    update = glu.child_in_torch(torch, params, "glu.", dense("fc2.", hidden))
    summed = update + (dense("skip.", x) if layer.skip else x)
    affine = params.get("norm.weight"), params.get("norm.bias")
    return functional.layer_norm(summed, summed.shape[-1:], *affine, layer.eps)


def benchmark_inputs(layer: GatedResidualNetwork, shape: Shape) -> list[Shape]:
    return [shape, (*shape[:-1], layer.context_dim)] if layer.context_dim else [shape]


SPEC = Spec(
    name="grn",
    docs=Docs(pytorch="the `tft-torch` package's, for `affine=True, eps=1e-5`"),
    parameter_count=parameter_count,
    matrix_products=4,
    examples=examples,
    cases=cases,
    torch=in_torch,
    benchmark=Benchmark(inputs=benchmark_inputs),
)
