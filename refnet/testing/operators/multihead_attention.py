import math
from collections.abc import Iterator, Mapping
from typing import Any

from refnet.layers.multihead_attention import MultiheadAttention
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.known_bugs import other_options
from refnet.testing.operators.shared.sequences import equal_unless_wanted, projected_attention
from refnet.testing.sizes import LARGEST_TESTED, Rule
from refnet.testing.spec import Benchmark, Booleans, Docs, Example, Peers, Spec

HEADS = 2  # unless the options say otherwise. A candidate cannot tell it from its arguments.


def examples(rows: int, cols: int) -> Iterator[Example]:
    options = {"embed_dim": 6, "num_heads": 2}
    yield Example("causal", [(2, 5, 6)], options | {"causal": True})
    yield Example("with a mask", [(2, 3, 6), (2, 5, 6), (2, 5, 6), Booleans((2, 1, 1, 5))], options)


def size_rules(request: CaseRequest) -> Mapping[str, Rule]:
    heads = request.option("num_heads") or HEADS
    return {"embed_dim": range(heads, heads * LARGEST_TESTED, heads)} | equal_unless_wanted(request)


def with_heads(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    for tagged in ATTENTION.finish(request, case):
        yield tagged._replace(options={"num_heads": HEADS})


ATTENTION = projected_attention("embed_dim")
INPUTS = ATTENTION._replace(rules=size_rules, finish=with_heads)


def in_torch(
    torch: Any,
    layer: MultiheadAttention,
    params: dict[str, Any],
    query: Any,
    key: Any = None,
    value: Any = None,
    mask: Any = None,
) -> Any:
    key, value = (query, query) if key is None else (key, value)
    (batch, queries, embed_dim), keys = query.shape, key.shape[1]
    hidden = None  # PyTorch's mask is true where a query may not attend.
    if layer.causal:
        hidden = torch.ones(queries, keys, dtype=torch.bool, device=query.device).triu(1)
    if mask is not None:
        hidden = ~mask if hidden is None else ~mask | hidden
        hidden = hidden.expand(batch, layer.num_heads, queries, keys).flatten(0, 1)
    module = torch.nn.MultiheadAttention(
        embed_dim, layer.num_heads, batch_first=True, device="meta"
    )
    options = {"attn_mask": hidden, "need_weights": False}
    return torch.func.functional_call(module, params, (query, key, value), options, strict=True)[0]


SPEC = Spec(
    name="multihead_attention",
    docs=Docs(pytorch="`nn.MultiheadAttention(batch_first=True)`"),
    parameter_count=lambda options: 4 * max(options.embed_dim, options.num_heads) ** 2,
    placeholder_options=lambda options: {
        "num_heads": HEADS,
        "embed_dim": options.get("num_heads", HEADS),
    },
    inputs=INPUTS,
    known_bugs=[*other_options("num_heads", 1, 2, 4, 8), *other_options("causal", True, False)],
    examples=examples,
    many_launches=True,
    peers=Peers(torch=in_torch),
    benchmark=Benchmark(
        matrix_products=4,
        options=lambda shape: {"embed_dim": shape[-1], "num_heads": math.gcd(shape[-1], 4)},
        max_steps=128,
    ),
)
