from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from refnet.core.checks import Shape
from refnet.layers.elu import ELU
from refnet.layers.grn import GatedResidualNetwork
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.operators import glu, linear
from refnet.testing.operators.shared.rows import COMPOSITE, from_axis, wide_enough
from refnet.testing.sizes import Rule, Sizes
from refnet.testing.spec import Benchmark, Docs, Example, Peers, Spec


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


def with_context(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """The width stays the same unless the options change it, so that `skip` is always absent."""
    axis, context_dim, hidden_dim = map(request.option, ("axis", "context_dim", "hidden_dim"))
    request.check_fits(case.kind, case.sizes["rows"], max(context_dim or 0, hidden_dim or 0))
    n, case = case.sizes["width"], from_axis(case, axis)
    (x,) = case.inputs
    context = [case.rng.normal(size=(*x.shape[:axis][:1], context_dim))] if context_dim else []
    yield case._replace(inputs=(x, *context), options={"hidden_dim": n + 2, "output_dim": n})


def size_rules(request: CaseRequest) -> Mapping[str, Rule]:
    width = request.option("input_dim") or request.option("output_dim")
    return {"width": width} if width else wide_enough(request)


def work(sizes: Sizes, budget: float) -> float:
    return 60_000 + 5 * (sizes["rows"] + 2 * sizes["width"]) * sizes["width"]


INPUTS = COMPOSITE._replace(
    options={"width": "input_dim"}, rules=size_rules, work=work, finish=with_context
)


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
    inputs=INPUTS,
    examples=examples,
    peers=Peers(torch=in_torch),
    benchmark=Benchmark(matrix_products=4, inputs=benchmark_inputs),
)
