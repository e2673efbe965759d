"""Correct float32 implementations that share no code with refnet, and round in different ways.

Each function gives (forward, backward). The keywords are where the planted faults go in.
"""

import numba
import numpy as np
from scipy import special

F = np.float32


def pairwise(x):
    return x.sum(-1, keepdims=True)


def sequential(x):
    return x.cumsum(-1)[..., -1:]


def backwards(x):
    return sequential(x[..., ::-1])


def padded(x, tile, fill=0):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % tile)], constant_values=fill)


def lanes(x):
    """As a warp does it: 32 running sums, and then a tree."""
    return pairwise(padded(x, 32).reshape(*x.shape[:-1], -1, 32).cumsum(-2)[..., -1, :])


SUMS = {"pairwise": pairwise, "sequential": sequential, "reversed": backwards, "32 lanes": lanes}


def peak_of(x):
    return x.max(-1, keepdims=True)


def down_columns(total, x):
    return total(np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T))[:, 0]


def softmax(total=pairwise, peak=peak_of):
    def forward(x):
        e = np.exp(x - peak(x))
        return e / total(e)

    def backward(dy, x):
        y = forward(x)
        return (y * (dy - total(dy * y)),)

    return forward, backward


def base_two_softmax():
    """As a GPU does it: exp2, a reciprocal, and subnormal numbers flushed."""

    def forward(x):
        e = np.exp2((x - peak_of(x)) * F(np.log2(np.e)))
        e = np.where(e < np.finfo(F).tiny, F(0), e)
        return e * (1 / lanes(e))

    return forward, None


@numba.njit(error_model="numpy")
def _online(rows, start):
    y = np.empty_like(rows)
    for i, row in enumerate(rows):
        peak, total = start, F(0)
        for x in row:
            higher = max(peak, x)
            total = total * np.exp(peak - higher) + np.exp(x - higher)
            peak = higher
        for j, x in enumerate(row):
            y[i, j] = np.exp(x - peak) / total
    return y


def online_softmax(start=-3e38):
    return lambda x: _online(_rows(x), F(start)).reshape(x.shape), None


def _rows(x):
    return np.ascontiguousarray(x).reshape(-1, x.shape[-1])


def log_softmax(total=pairwise):
    def forward(x):
        shifted = x - peak_of(x)
        return shifted - np.log(total(np.exp(shifted)))

    return forward, lambda dy, x: (dy - np.exp(forward(x)) * total(dy),)


def cross_entropy(total=pairwise, ignored=None, log_p=None, count=np.sum, mass=None):
    log_p, mass = log_p or log_softmax(total)[0], mass or total

    def spread(x, target):
        if target.dtype.kind == "f":
            return target, F(x[..., 0].size)
        one_hot = (np.arange(x.shape[-1]) == target[..., None]).astype(F)
        return one_hot, F(max(count(target != ignored), 1))

    def forward(x, target):
        t, divisor = spread(x, target)
        return -total(total(np.where(t != 0, t * log_p(x), F(0))).ravel())[0] / divisor

    def backward(dy, x, target):
        t, divisor = spread(x, target)
        return (np.exp(log_p(x)) * mass(t) - t) * (dy / divisor), None

    return forward, backward


def two_pass(total):
    def moments(x):
        mean = total(x) / F(x.shape[-1])
        return mean, total((x - mean) ** 2) / F(x.shape[-1])

    return moments


@numba.njit
def _welford(rows):
    moments = np.empty((2, len(rows)), F)
    for i, row in enumerate(rows):
        mean, squares = F(0), F(0)
        for seen, x in enumerate(row):
            step = x - mean
            mean += step / F(seen + 1)
            squares += step * (x - mean)
        moments[0, i], moments[1, i] = mean, squares / F(len(row))
    return moments


def welford(x):
    return _welford(_rows(x)).reshape(2, *x.shape[:-1], 1)


def layer_norm(total=pairwise, moments=None, std=lambda variance: np.sqrt(variance + F(1e-5))):
    def normalized(x):
        mean, variance = (moments or two_pass(total))(x)
        return (x - mean) / std(variance), std(variance)

    def backward(dy, x, weight, bias):
        (normal, spread), g, n = normalized(x), dy * weight, F(x.shape[-1])
        dx = (g - total(g) / n - normal * (total(g * normal) / n)) / spread
        return dx, down_columns(total, dy * normal), down_columns(total, dy)

    return lambda x, weight, bias: normalized(x)[0] * weight + bias, backward


def rms_norm(total=pairwise, root=lambda square: np.sqrt(square + F(1e-6))):
    def backward(dy, x, weight):
        rms, g = root(total(x * x) / F(x.shape[-1])), dy * weight
        dx = g / rms - x * (total(g * x) / F(x.shape[-1])) / rms**3
        return dx, down_columns(total, dy * x / rms)

    return lambda x, weight: x / root(total(x * x) / F(x.shape[-1])) * weight, backward


def row_total(total=pairwise, mean=False):
    """For options={"axis": -1}."""

    def divisor(x):
        return F(x.shape[-1] if mean else 1)

    def backward(dy, x):
        return (np.repeat(dy[..., None], x.shape[-1], -1) / divisor(x),)

    return lambda x: total(x)[..., 0] / divisor(x), backward


def row_max(peak=peak_of, sharers=lambda ties: ties.sum(-1, keepdims=True)):
    def backward(dy, x):
        ties = (x == peak(x)).astype(F)
        return (dy[..., None] * ties / sharers(ties),)

    return lambda x: peak(x)[..., 0], backward


def linear(total=pairwise, operand=lambda x: x):
    def product(a, b):
        """a @ b.T, term by term."""
        return np.stack([total(operand(a) * operand(row))[..., 0] for row in b], -1)

    def backward(dy, x, weight, bias):
        dweight = product(_rows(dy).T, _rows(x).T) if x.shape[-1] < 300 else None
        if dweight is None:  # few rows, and so short sums
            return (
                operand(dy) @ operand(weight),
                operand(_rows(dy)).T @ operand(_rows(x)),
                dy.sum(0),
            )
        return product(dy, weight.T), dweight, down_columns(total, dy)

    return lambda x, weight, bias: product(x, weight) + bias, backward


def tf32(x):
    """Chopped to 11 bits, which is the cruder way."""
    return (np.ascontiguousarray(x).view(np.uint32) & np.uint32(0xFFFFE000)).view(F)


def dropout(p=0.5, scale=None, draw=lambda seed, shape: np.random.default_rng(seed).random(shape)):
    def forward(x, seed):
        return np.where(draw(seed, x.shape) < p, F(0), x * F(scale or 1 / (1 - p)))

    return forward, lambda dy, x, seed: (forward(dy, seed),)


def attention(causal=False, hidden=np.greater, scale=lambda features: features**-0.5):
    def forward(q, k, v):
        scores = q @ k.mT * F(scale(q.shape[-1]))
        if causal:
            later = hidden(np.arange(k.shape[-2]), np.arange(q.shape[-2])[:, None])
            scores = np.where(later, -np.inf, scores)
        return softmax()[0](scores) @ v

    return forward, None


def grn(activation=lambda h: np.where(h > 0, h, np.expm1(h)), gate=special.expit, residual=1):
    def forward(x, w1, b1, w2, b2, wg, bg, wv, bv):
        update = activation(x @ w1.T + b1) @ w2.T + b2
        z = gate(update @ wg.T + bg) * (update @ wv.T + bv) + residual * x
        return (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + F(1e-10))

    return forward, None


ROWS = {"axis": -1}

# name: (layer, options, (forward, backward))
VARIANTS = {
    f"{layer} {options.get('op', '')}, {order}".replace(" ,", ","): (layer, options, build(total))
    for order, total in SUMS.items()
    for layer, options, build in [
        ("softmax", {}, softmax),
        ("log_softmax", {}, log_softmax),
        ("softmax_cross_entropy", {}, cross_entropy),
        ("layer_norm", {}, layer_norm),
        ("rms_norm", {}, rms_norm),
        ("reduction", ROWS | {"op": "sum"}, row_total),
        ("reduction", ROWS | {"op": "mean"}, lambda total: row_total(total, mean=True)),
        ("linear", {}, linear),
    ]
} | {
    "softmax, online": ("softmax", {}, online_softmax()),
    "softmax, base 2": ("softmax", {}, base_two_softmax()),
    "layer_norm, Welford": ("layer_norm", {}, layer_norm(moments=welford)),
    "ignored labels": ("softmax_cross_entropy", {"ignore_label": -1}, cross_entropy(ignored=-1)),
    "reduction max": ("reduction", ROWS | {"op": "max"}, row_max()),
    "dropout": ("dropout", {}, dropout()),
    "dropout, rare": ("dropout", {"p": 0.01}, dropout(0.01)),
    "attention": ("attention", {"causal": True}, attention(causal=True)),
    "grn": ("grn", {}, grn()),
    "softmax, SciPy": ("softmax", {}, (lambda x: special.softmax(x, -1), None)),
    "log_softmax, SciPy": ("log_softmax", {}, (lambda x: special.log_softmax(x, -1), None)),
    "sigmoid, SciPy": ("sigmoid", {}, (special.expit, None)),
    "gelu, SciPy": ("gelu", {}, (lambda x: x * special.ndtr(x), None)),
}
