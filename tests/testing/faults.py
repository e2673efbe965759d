"""Planted faults: each is a correct float32 implementation with one plausible mistake."""

from typing import NamedTuple

import numpy as np
from scipy import special

from benchmarks.implementations import correct as ok
from benchmarks.implementations.correct import ROWS, F, max_of_rows, padded, pairwise


class Fault(NamedTuple):
    layer: str
    functions: tuple  # forward, and backward or None
    hint: str  # some words of what the report suggests
    options: dict = {}  # noqa: RUF012


def forward_only(layer, forward, hint, options=None):
    return Fault(layer, (forward, None), hint, options or {})


def backward_of(layer, right, spoil, hint="forward pass is right", options=None):
    """`spoil` gets the right gradients, and then the backward pass's arguments."""
    forward, backward = right
    return Fault(layer, (forward, lambda *args: spoil(backward(*args), *args)), hint, options or {})


def moments_of(mean, variance):
    return ok.layer_norm(moments=lambda x: (mean(x), variance(x, mean(x))))


def mean_of(x):
    return pairwise(x) / F(x.shape[-1])


def in_half(x):
    return x.astype(np.float16).cumsum(-1)[..., -1:].astype(F)


def as_if_contiguous(x):
    return np.lib.stride_tricks.as_strided(x, strides=np.empty(x.shape, F).strides)


def wrapped_rows(x):
    return x[np.arange(len(x)).astype(np.uint16)]


def comparing_max(x):
    """`best = x > best ? x : best`, which keeps a NaN only if it comes first."""
    return np.where(np.isnan(x[..., :1]), F(np.nan), np.fmax.reduce(x, -1, keepdims=True))


def last_write_wins(dy, indices, weight):
    dweight = np.zeros_like(weight)
    dweight[indices] += dy
    return None, dweight


softmax, log_softmax, cross_entropy = ok.softmax()[0], ok.log_softmax()[0], ok.cross_entropy()[0]
CE, MAX = "softmax_cross_entropy", ROWS | {"op": "max"}
elu = (lambda x: np.where(x > 0, x, np.expm1(x)), lambda dy, x: (dy,))
fresh = np.random.default_rng(0)

FAULTS = {
    "softmax with no shift": Fault("softmax", ok.softmax(row_max=lambda x: 0), "exp overflow"),
    "softmax whose maximum starts at 0": Fault(
        "softmax", ok.softmax(row_max=lambda x: np.maximum(max_of_rows(x), 0)), "start at 0"
    ),
    "online softmax that starts at -inf": Fault("softmax", ok.online_softmax(-np.inf), "masked"),
    "softmax with one maximum for all rows": Fault(
        "softmax", ok.softmax(row_max=np.max), "maximum"
    ),
    "softmax with padding lanes of 0": forward_only(
        "softmax", lambda x: softmax(padded(x, 32))[..., : x.shape[-1]], "padding"
    ),
    "softmax that stops at 4,096 columns": Fault(
        "softmax", ok.softmax(lambda e: pairwise(e[..., :4096])), "width > 4,096"
    ),
    "softmax with 1e-5 added to the sum": Fault(
        "softmax", ok.softmax(lambda e: pairwise(e) + F(1e-5)), "relative error of"
    ),
    "softmax rounded to float16": forward_only(
        "softmax", lambda x: softmax(x).astype(np.float16).astype(F), "rounded to float16"
    ),
    "softmax that ignores strides": forward_only(
        "softmax", lambda x: softmax(as_if_contiguous(x)), "not contiguous"
    ),
    "softmax on axis 1": forward_only("softmax", lambda x: special.softmax(x, 1), "more axes"),
    "softmax with a 16-bit row index": forward_only(
        "softmax", lambda x: softmax(wrapped_rows(x)), "rows 65,536 to"
    ),
    "softmax backward with only the diagonal": backward_of(
        "softmax", ok.softmax(), lambda _, dy, x: (dy * softmax(x) * (1 - softmax(x)),)
    ),
    "softmax backward that sums over axis 1": backward_of(
        "softmax",
        ok.softmax(),
        lambda _, dy, x: (softmax(x) * (dy - (dy * softmax(x)).sum(1, keepdims=True)),),
        "more axes",
    ),
    "log of an underflowed softmax": forward_only(
        "log_softmax", lambda x: np.log(softmax(x)), "underflowed"
    ),
    "log-softmax with the normaliser rounded away": forward_only(
        "log_softmax", lambda x: x - special.logsumexp(x, -1, keepdims=True), "rounds it away"
    ),
    "cross-entropy of a clamped probability": Fault(
        CE, ok.cross_entropy(log_p=lambda x: np.maximum(log_softmax(x), F(-87.3365))), "clamped"
    ),
    "cross-entropy whose mean counts ignored labels": Fault(
        CE,
        ok.cross_entropy(ignored=-1, count=np.size),
        "normalization='full'",
        {"ignore_label": -1},
    ),
    "cross-entropy backward as p - t": Fault(CE, ok.cross_entropy(mass=lambda t: 1), "sum to 1"),
    "cross-entropy backward that ignores dy": backward_of(
        CE, ok.cross_entropy(), lambda right, dy, *_: (right[0] / dy, None)
    ),
    "layer norm with a one-pass variance": Fault(
        "layer_norm", moments_of(mean_of, lambda x, m: mean_of(x * x) - m * m), "E[x²]"
    ),
    "layer norm with eps outside the root": Fault(
        "layer_norm", ok.layer_norm(std=lambda v: np.sqrt(v) + F(1e-5)), "eps"
    ),
    "layer norm with eps 1e-6": Fault(
        "layer_norm", ok.layer_norm(std=lambda v: np.sqrt(v + F(1e-6))), "eps"
    ),
    "layer norm with the unbiased variance": Fault(
        "layer_norm",
        moments_of(mean_of, lambda x, m: pairwise((x - m) ** 2) / F(max(x.shape[-1] - 1, 1))),
        "n − 1",
    ),
    "layer norm whose variance counts padding": Fault(
        "layer_norm",
        moments_of(mean_of, lambda x, m: pairwise((padded(x, 32) - m) ** 2) / F(x.shape[-1])),
        "padding",
    ),
    "layer-norm dx without the weight": Fault(
        "layer_norm",
        (ok.layer_norm()[0], lambda dy, x, w, b: ok.layer_norm()[1](dy, x, np.ones_like(w), b)),
        "forward pass is right: what fails is d input 0.",
    ),
    "layer-norm dbias of the first 1,024 rows": backward_of(
        "layer_norm",
        ok.layer_norm(),
        lambda right, dy, *_: (*right[:2], ok.down_columns(pairwise, dy[:1024])),
        "what fails is d bias.",
    ),
    "RMS norm with eps outside the root": Fault(
        "rms_norm", ok.rms_norm(root=lambda square: np.sqrt(square) + F(1e-6)), "eps"
    ),
    "sum that drops the last of a long row": Fault(
        "reduction", ok.sum_reduction(lambda x: pairwise(x[..., :50_256])), "width > 32,769", ROWS
    ),
    "sum of whole vectors of 4": Fault(
        "reduction", ok.sum_reduction(lambda x: pairwise(x[..., : x.shape[-1] & ~3])), "of 4", ROWS
    ),
    "mean accumulated in float16": Fault(
        "reduction", ok.sum_reduction(in_half, mean=True), "precision", ROWS | {"op": "mean"}
    ),
    "max that drops NaN": Fault("reduction", ok.max_reduction(comparing_max), "NaN", MAX),
    "max that starts at 0": forward_only(
        "reduction", lambda x: x.max(-1, initial=0), "start at 0", MAX
    ),
    "max whose ties each take the whole gradient": Fault(
        "reduction", ok.max_reduction(tie_count=lambda ties: 1), "every tie", MAX
    ),
    "linear in TF32, unstated": Fault("linear", ok.linear(operand=ok.tf32), "tf32"),
    "linear dweight transposed": backward_of(
        "linear", ok.linear(), lambda r, *_: (r[0], r[1].T.reshape(r[1].shape), r[2]), "d weight"
    ),
    "ELU gradient blended with a mask": backward_of(
        "elu", elu, lambda _, dy, x: (dy * ((x > 0) + (x <= 0) * np.exp(x)),), "branch not taken"
    ),
    "sigmoid as e / (1 + e)": forward_only(
        "sigmoid", lambda x: np.exp(x) / (1 + np.exp(x)), "exp overflow"
    ),
    "ReLU gradient as y / x": Fault(
        "relu", (lambda x: np.maximum(x, 0), lambda dy, x: (dy * (np.maximum(x, 0) / x),)), "kink"
    ),
    "GELU by the tanh formula, unstated": forward_only(
        "gelu",
        lambda x: x * special.expit(F(1.5957691) * (x + F(0.044715) * x**3)),
        "approximate='tanh'",
    ),
    "dropout without the scale": Fault("dropout", ok.dropout(scale=1), "0.5 times"),
    "dropout that keeps with probability p": Fault(
        "dropout", ok.dropout(0.9, scale=1 / 0.9), "p is 0.1", {"p": 0.1}
    ),
    "dropout that ignores the seed": Fault(
        "dropout", (ok.dropout(draw=lambda seed, shape: fresh.random(shape))[0], None), "seed"
    ),
    "dropout with one mask for all rows": Fault(
        "dropout",
        ok.dropout(draw=lambda seed, s: np.random.default_rng(seed).random(s[-1])),
        "p is 0.5",
    ),
    "dropout with another mask on the way back": Fault(
        "dropout",
        (ok.dropout()[0], lambda dy, x, seed: ok.dropout()[1](dy, x, seed + 1)),
        "forward pass is right",
    ),
    "embedding whose last gradient wins": Fault(
        "embedding", (lambda indices, weight: weight[indices], last_write_wins), "repeated"
    ),
    "attention that hides the diagonal": Fault(
        "attention",
        ok.attention(True, lambda key, query: (key >= query) & (key > 0)),
        "elements are wrong",
        {"causal": True},
    ),
    "GRN with ReLU for ELU": Fault("grn", ok.grn(lambda h: np.maximum(h, 0)), "elements are wrong"),
    "GRN whose residual is 0.1% short": Fault(
        "grn", ok.grn(residual=F(0.999)), "relative error of 0.00"
    ),
}
