import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from refnet.layers.embedding import Embedding
from refnet.testing.cases.limits import MAX_ELEMENTS
from refnet.testing.cases.patterns import SOME_WIDTHS
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs, Options
from refnet.testing.cases.sweep import CASE_WORK, affordable
from refnet.testing.known_bugs import gives, other_options
from refnet.testing.sizes import Rule
from refnet.testing.spec import Benchmark, Docs, Example, Labels, Peers, Spec, UnsupportedNode


def fewest_entries(options: Options) -> int:
    """The number of rows in the smallest table that has the row `padding_idx`."""
    index = options.get("padding_idx")
    return int(max(index + 1, -index)) if isinstance(index, int | np.integer) else 1


def room_for_padding(request: CaseRequest) -> Mapping[str, Rule]:
    return {"num_embeddings": range(fewest_entries(request.options), MAX_ELEMENTS)}


def repeated_indices(request: CaseRequest) -> Iterator[CaseInputs]:
    wanted = ({"rows": 9, "num_embeddings": 2, "embedding_dim": n} for n in SOME_WIDTHS)
    yield from request.draw("repeats", *wanted)
    long = affordable(request, {"rows": 4096, "num_embeddings": 1}, CASE_WORK)
    yield from (case._replace(dy=1.0) for case in request.draw("long-sum", *filter(None, [long])))


def with_padding(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    if (index := request.option("padding_idx")) is not None:
        case.inputs[0].flat[1::3] = index % case.sizes["num_embeddings"]
    yield case


INPUTS = Inputs(
    "...: index below num_embeddings",
    largest={"embedding_dim": 8193},
    widths=["embedding_dim"],
    options={"num_embeddings": "num_embeddings", "embedding_dim": "embedding_dim"},
    rules=room_for_padding,
    work=lambda sizes, budget: (sizes["rows"] + sizes["num_embeddings"]) * sizes["embedding_dim"],
    extra=repeated_indices,
    finish=with_padding,
)


def last_write_wins(layer: Embedding, dy: Any, indices: Any, weight: Any) -> Any:
    dweight = np.zeros_like(weight)
    dweight[indices] = dy
    return dweight


def in_torch(torch: Any, layer: Embedding, params: dict[str, Any], indices: Any) -> Any:
    return torch.nn.functional.embedding(indices, params["weight"], layer.padding_idx)


def from_gather(device: str, data: Any, indices: Any, axis: int) -> Any:
    if indices.min() < 0:
        raise UnsupportedNode("a negative index")
    table = np.moveaxis(data, axis, 0)
    layer = Embedding(len(table), table[0].size)
    layer.load_params({"weight": table.reshape(len(table), -1)})
    y = np.asarray(layer.on(device)(indices)).reshape(*indices.shape, *table.shape[1:])
    return np.moveaxis(y, range(indices.ndim), range(axis, axis + indices.ndim))


SPEC = Spec(
    name="embedding",
    docs=Docs(pytorch="`nn.Embedding`", flops="0"),
    targets=[0],
    parameter_count=lambda options: options.num_embeddings * options.embedding_dim,
    placeholder_options=lambda options: {"num_embeddings": fewest_entries(options)},
    inputs=INPUTS,
    known_bugs=[
        gives(
            "one gradient replacing another where an index is repeated: they should add up.",
            last_write_wins,
            tensor="d weight",
        ),
        *other_options("padding_idx", None, 0),
    ],
    examples=lambda rows, cols: [
        Example("repeats", [Labels((rows, 3), 4)], {"num_embeddings": 5, "embedding_dim": 6})
    ],
    peers=Peers(
        torch=in_torch,
        from_onnx={"Gather": from_gather},
    ),
    benchmark=Benchmark(  # the shape is the output's
        options=lambda shape: {"num_embeddings": math.prod(shape[:-1])},
        inputs=lambda layer, shape: [],
        fixed_inputs=lambda layer, shape: [Labels(shape[:-1], layer.num_embeddings)],
        backward_reads_params=False,
    ),
)
