import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from refnet.core.checks import Shape
from refnet.layers.embedding import Embedding
from refnet.testing.cases.limits import MAX_ELEMENTS
from refnet.testing.cases.request import MAX_WIDTH_OF_MANY_ROWS, CaseInputs, CaseRequest
from refnet.testing.cases.rows import MANY_ROWS, SOME_WIDTHS
from refnet.testing.known_bugs import gives, other_options
from refnet.testing.sizes import Rule, Size, SizeSpec
from refnet.testing.spec import Benchmark, Docs, Example, Labels, Options, Spec, UnsupportedNode


def fewest_entries(options: Options) -> int:
    """The number of rows in the smallest table that has the row `padding_idx`."""
    index = options.get("padding_idx")
    return int(max(index + 1, -index)) if isinstance(index, int | np.integer) else 1


def implied_rules(request: CaseRequest) -> Mapping[str, Rule | None]:
    entries = request.option("num_embeddings")
    if entries is None and request.option("padding_idx") is not None:
        entries = range(fewest_entries(request.options), MAX_ELEMENTS)
    return {"num_embeddings": entries, "embedding_dim": request.option("embedding_dim")}


SIZES = SizeSpec(
    {
        "rows": Size(4097),
        "num_embeddings": Size(65_537),
        "embedding_dim": Size(8193, is_width=True),
    },
    measure=lambda case: {"rows": case.inputs[0].size, **case.options},
    work=lambda sizes: (sizes["rows"] + sizes["num_embeddings"]) * sizes["embedding_dim"],
    implied_rules=implied_rules,
)


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    def case(kind: str, shape: Shape, entries: int, dim: int) -> CaseInputs:
        sizes = request.fit(rows=math.prod(shape), num_embeddings=entries, embedding_dim=dim)
        rows, entries, dim = sizes.values()
        shape = shape if rows == math.prod(shape) else (*[1] * (len(shape) - 1), rows)
        rng = request.rng(kind, shape, dim)
        indices = entries - 1 - rng.permutation(rows) % min(entries, 999)
        if kind == "sizes":  # from all over the table, with its first and last entries
            indices = rng.integers(entries, size=rows)
            indices[0], indices[-1] = 0, entries - 1
        if request.option("padding_idx") is not None:
            indices[1::3] = request.option("padding_idx") % entries
        options = {"num_embeddings": entries, "embedding_dim": dim}
        return CaseInputs(kind, dim, (indices.reshape(shape),), options)

    dims = dict.fromkeys(request.fit(embedding_dim=n)["embedding_dim"] for n in [1, *SOME_WIDTHS])
    for dim in dims:
        yield case("random", (5,), 7, dim)
        yield case("repeats", (9,), 2, dim)
    yield case("strided", (4, 3), 12, 3)
    yield case("rank", (2, 3, 2), 12, 3)
    if min(dims) <= MAX_WIDTH_OF_MANY_ROWS:
        yield case("long-sum", (4096,), 1, 3)._replace(dy=1.0)
        yield case("many-rows", (MANY_ROWS,), MANY_ROWS, 3)
    for sizes in request.sweep():
        yield case("sizes", (sizes["rows"],), sizes["num_embeddings"], sizes["embedding_dim"])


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
    parameter_count=lambda options: options.num_embeddings * options.embedding_dim,
    examples=lambda rows, cols: [
        Example("repeats", [Labels((rows, 3), 4)], {"num_embeddings": 5, "embedding_dim": 6})
    ],
    cases=cases,
    sizes=SIZES,
    targets=[0],
    placeholder_options=lambda options: {"num_embeddings": fewest_entries(options)},
    known_bugs=[
        gives(
            "one gradient replacing another where an index is repeated: they should add up.",
            last_write_wins,
            tensor="d weight",
        ),
        *other_options("padding_idx", None, 0),
    ],
    torch=in_torch,
    from_onnx={"Gather": from_gather},
    benchmark=Benchmark(  # the shape is the output's
        options=lambda shape: {"num_embeddings": math.prod(shape[:-1])},
        inputs=lambda layer, shape: [],
        fixed_inputs=lambda layer, shape: [Labels(shape[:-1], layer.num_embeddings)],
        backward_reads_params=False,
    ),
)
