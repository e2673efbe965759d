import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy

from refnet.layers.attention import Attention
from refnet.testing.conventions import (
    DX,
    Amendment,
    CandidateRun,
    Convention,
    accepting,
    both,
    changed,
)
from refnet.testing.known_bugs import KnownBug, WrongResult, gives, other_options
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.numerics.precision import is_float, rounded
from refnet.testing.numerics.reference import Expected, Reference
from refnet.testing.operators.shared.attention_inputs import ATTENTION
from refnet.testing.operators.shared.statistics import log_sum_exp
from refnet.testing.spec import (
    Benchmark,
    Booleans,
    Docs,
    Example,
    Fused,
    Outputs,
    Peers,
    Spec,
    UnsupportedNode,
)

OTHER_ATTENTION = "attention with a cache, a cap, lengths or a two-sided window"


def examples(rows: int, cols: int) -> Iterator[Example]:
    keys = rows + 2
    yield Example("", [(rows, 4), (keys, 4), (keys, 3)], {"scale": 0.3})
    inputs = [(2, rows, 5), (2, keys, 5), (2, keys, 6)]
    yield Example("causal", inputs, {"causal": True, "query_offset": 2})
    heads = [(2, 4, rows, 5), (2, 2, keys, 5), (2, 2, keys, 6)]
    options = {"causal": True, "query_offset": "end", "window": rows // 2 + 1}
    yield Example("grouped heads and a window", heads, options)
    yield Example("boolean mask", [*heads, Booleans((2, 1, 1, keys))], {"causal": True})
    yield Example("float mask", [*heads, (1, 4, rows, keys)])


def visible_in(layer: Attention, q: Any, k: Any, mask: Any = None) -> np.ndarray:
    """Whether each query sees each key, in a shape that broadcasts to the scores'."""
    queries, keys = q.shape[-2], k.shape[-2]
    visible = np.tri(queries, keys, layer._offset(queries, keys) if layer.causal else keys, bool)
    # Of the keys that a query could see, keep the last `window`.
    if layer.window:
        visible &= np.cumsum(visible[:, ::-1], axis=1)[:, ::-1] <= layer.window
    if mask is None:
        return visible
    return visible & (mask if mask.dtype == bool else mask != -np.inf)


def for_each_head(x: Any, q: Any) -> Any:
    """k or v, with each head repeated for all the heads of q that share it."""
    if x.shape[:-2] == q.shape[:-2]:
        return x
    return x[..., np.arange(q.shape[-3]) // (q.shape[-3] // x.shape[-3]), :, :]


def scores_of(layer: Attention, q: Any, k: Any, mask: Any = None, fill: float = -np.inf) -> Any:
    scores = (q @ for_each_head(k, q).mT) * layer._factor(q)
    if mask is not None and mask.dtype != bool:
        scores = scores + mask
    visible = visible_in(layer, q, k, mask)
    return scores if visible.all() else np.where(visible, scores, fill)


def lse(layer: Attention, cache: Any, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    return log_sum_exp(scores_of(layer, q, k, mask), -1)


def inputs_of(run: CandidateRun) -> list[Any]:
    """q, k, v and the mask or None, with their floats in float64."""
    given = (*run.inputs, None)[:4]
    return [np.asarray(x, np.float64) if is_float(x) else x for x in given]


def unread_values(run: CandidateRun) -> Amendment | None:
    """A masked key's weight of 0 times NaN is NaN, unless the kernel never reads that row of v."""
    q, k, v, mask = inputs_of(run)
    if (not run.layer.causal and mask is None) or np.isfinite(v).all():
        return None
    spoiled = visible_in(run.layer, q, k, mask) @ (1.0 * ~np.isfinite(for_each_head(v, q)))
    unseen = (spoiled == 0) & np.isfinite(run.result(OUTPUT))
    clean = run.reference_for((q, k, np.where(np.isfinite(v), v, 0), mask))[OUTPUT]

    def amend(expected: Reference) -> Reference:
        value = np.where(unseen, clean.value, expected[OUTPUT].value)
        return changed(expected, OUTPUT, value, unseen * clean.allowed)

    return amend


def window_past_the_keys(run: CandidateRun) -> Amendment | None:
    """Expect a window that ends at query + offset even if the keys end before that."""
    q, k, v, mask = inputs_of(run)
    queries, keys, window = q.shape[-2], k.shape[-2], run.layer.window
    offset = keys - queries if run.layer.query_offset == "end" else run.layer.query_offset
    if window is None or queries + offset <= keys:
        return None
    behind = np.tri(queries, keys, max(-queries, min(offset - window, keys)), bool)
    own = np.True_ if mask is None else mask
    moved = replace(
        run, inputs=(q, k, v, np.where(behind, -np.inf if is_float(own) else False, own))
    )
    found = moved.reference_for(moved.inputs)
    blind = ~(visible_in(run.layer, q, k) & ~behind).any(axis=-1)
    amend = both(unread_values(moved) or (lambda same: same), accepting_nan(run, blind))
    return lambda expected: amend(found)


def rounded_queries(run: CandidateRun) -> Amendment | None:
    """Expect what follows from storing q times the scale, or times that and log2(e), in 16 bits."""
    storage, scale = run.precision.storage, run.layer._factor(run.x)
    if storage.itemsize > 2 or not scale:
        return None

    def rescaled(factor: float) -> tuple[Attention, np.ndarray]:
        layer = Attention(
            run.layer.causal, scale / factor, run.layer.query_offset, run.layer.window
        )
        return layer, rounded(run.x * factor, storage)

    def distance(factor: float) -> float:
        layer, q = rescaled(factor)
        y = layer(np.asarray(q, np.float64), *inputs_of(run)[1:])
        return np.nansum(np.abs(y - run.result(OUTPUT))) / np.nansum(np.abs(y))

    # Tracking errors is slow. So first find the factor that fits the result best without it, and
    # give up unless that is within 5%.
    nearest, factor = min((distance(c), c) for c in (scale, scale * math.log2(math.e)))
    if not nearest < 0.05:
        return None
    layer, q = rescaled(factor)
    found = replace(run, build_layer=lambda: layer).reference_at(q)
    if DX in found:  # by the chain rule
        found[DX] = Expected(factor * found[DX].value, abs(factor) * found[DX].allowed)
    return lambda expected: {name: found[name] for name in expected}


def no_visible_key(run: CandidateRun) -> Amendment | None:
    """For a query that sees no key, accept any log-sum-exp, and NaN as the output.

    But NaN is a fault if it is only the mask that hides the keys, as in every padded batch.
    """
    q, k, _, mask = inputs_of(run)
    blind = ~visible_in(run.layer, q, k, mask).any(axis=-1)
    if not blind.any():
        return None
    without_the_mask = ~visible_in(run.layer, q, k).any(axis=-1)
    return both(accepting(run, "lse", blind), accepting_nan(run, without_the_mask))


def accepting_nan(run: CandidateRun, queries: Any) -> Amendment:
    return both(accepting(run, "lse", queries), accepting(run, OUTPUT, queries[:, None], np.nan))


def with_a_finite_fill(
    fill: float, layer: Attention, q: Any, k: Any, v: Any, mask: Any = None
) -> Any:
    return scipy.special.softmax(scores_of(layer, q, k, mask, fill), axis=-1) @ for_each_head(v, q)


def without_the_shift(layer: Attention, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    e = np.exp(scores_of(layer, q, k, mask))
    return e / e.sum(axis=-1, keepdims=True) @ for_each_head(v, q)


def with_alternating_heads(layer: Attention, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    in_turn = np.arange(q.shape[-3]) % k.shape[-3]
    return layer(q, k[..., in_turn, :, :], v[..., in_turn, :, :], mask)


def with_an_inverted_mask(layer: Attention, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    return layer(q, k, v, mask if mask is None or is_float(mask) else ~mask)


def without_the_mask(layer: Attention, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    return layer(q, k, v)


def window_off_by(step: int) -> KnownBug:
    def explains(failed: WrongResult) -> bool:
        if not (window := failed.layer.window):
            return False
        case = replace(failed.case, options=failed.case.options | {"window": window + step})
        return failed.matches(failed.reference_for(case).value)

    size = "long" if step > 0 else "short"
    advice = "it should hold `window` keys, the query's own among them"
    return KnownBug(
        f"The result is that of a window that is one key too {size}: {advice}.", explains
    )


KNOWN_BUGS = [
    *other_options("causal", True, False),
    *other_options("query_offset", "end", 0, 1, -1),
    *other_options("scale", 1.0),
    *map(window_off_by, (1, -1)),
    gives("heads that take turns: head h should use key head h // group.", with_alternating_heads),
    gives('an inverted mask: True should mean "may attend".', with_an_inverted_mask),
    gives(
        "a softmax of no keys: a query that sees none should give 0.",
        partial(with_a_finite_fill, -np.inf),
    ),
    gives("attention with no mask: is the mask left out?", without_the_mask),
    gives("a softmax with no shift by the maximum: does exp overflow?", without_the_shift),
    *(
        gives(
            f"a mask filled with {fill:g}, or so: it should be -inf.",
            partial(with_a_finite_fill, fill),
        )
        for fill in (-1e5, -1e4, -1e3, -100, -30)
    ),
]


def in_torch(
    torch: Any, layer: Attention, params: dict[str, Any], q: Any, k: Any, v: Any, mask: Any = None
) -> Any:
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention,
        scale=layer.scale,
        enable_gqa=k.shape[:-2] != q.shape[:-2],
    )
    if mask is None and not layer.query_offset and not layer.window:
        return attend(q, k, v, is_causal=layer.causal)
    visible = torch.as_tensor(visible_in(layer, q, k), device=q.device)
    if mask is None or mask.dtype == torch.bool:
        return attend(q, k, v, visible if mask is None else visible & mask)
    return attend(q, k, v, mask.masked_fill(~visible, -math.inf))


def only_flash_attention(torch: Any) -> Any:
    """Left to itself, PyTorch may choose cuDNN's kernel or another."""
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION)


def from_onnx(
    device: str,
    q: Any,
    k: Any,
    v: Any,
    *others: Any,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    **attributes: Any,
) -> Any:
    if q.dtype.name == "bfloat16":
        raise UnsupportedNode("bfloat16")
    window = None if left_window_size < 0 else left_window_size + 1
    # ONNX's further inputs are the mask, the cached keys and values, and the keys' true lengths.
    is_mask = [x.dtype.kind != "i" for x in others]
    if is_mask not in ([], [True]) or attributes.get("softcap") or (window and not is_causal):
        raise UnsupportedNode(OTHER_ATTENTION)
    if q_num_heads:
        heads = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2) for x, n in heads)
    y = np.asarray(Attention(bool(is_causal), scale, window=window).on(device)(q, k, v, *others))
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if q_num_heads else y


SPEC = Spec(
    name="attention",
    docs=Docs(
        pytorch="`F.scaled_dot_product_attention`",
        flops="2 · (features + values) + 4 a score, +1 an element of `q`",
    ),
    targets=(3,),
    inputs=ATTENTION,
    outputs=Outputs(statistics={"lse": lse}),
    conventions=[
        Convention(
            "window past the keys",
            "a window moves on with the query after the last key, and so holds fewer keys",
            window_past_the_keys,
        ),
        Convention(
            "scaled queries",
            "q is scaled, and rounded to 16 bits again, before the product",
            rounded_queries,
        ),
        Convention(
            "unread values", "NaN in a masked key's row of v is not passed on", unread_values
        ),
        Convention(
            "no visible key", "a query that sees no key gives NaN, and not 0", no_visible_key
        ),
    ],
    known_bugs=KNOWN_BUGS,
    examples=examples,
    peers=Peers(
        torch=in_torch,
        from_onnx={"Attention": from_onnx},
    ),
    benchmark=Benchmark(
        matrix_products=2,
        variants={"": {}, "causal": {"causal": True}},
        inputs=lambda layer, shape: [shape] * 3,
        max_steps=256,
        matrix_side=lambda shape: max(shape[-2:]),
        fused=Fused("causal", (4, 16, 4096, 64), only_flash_attention),
    ),
)
