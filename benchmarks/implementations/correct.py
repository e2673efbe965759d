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


def max_of_rows(x):
    return x.max(-1, keepdims=True)


def down_columns(row_sum, x):
    return row_sum(np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T))[:, 0]


def softmax(row_sum=pairwise, row_max=max_of_rows):
    def forward(x):
        e = np.exp(x - row_max(x))
        return e / row_sum(e)

    def backward(dy, x):
        y = forward(x)
        return (y * (dy - row_sum(dy * y)),)

    return forward, backward


def base_two_softmax():
    """As a GPU does it: exp2, a reciprocal, and subnormal numbers flushed."""

    def forward(x):
        e = np.exp2((x - max_of_rows(x)) * F(np.log2(np.e)))
        e = np.where(e < np.finfo(F).tiny, F(0), e)
        return e * (1 / lanes(e))

    return forward, None


@numba.njit(error_model="numpy")
def _online(rows, start):
    y = np.empty_like(rows)
    for i, row in enumerate(rows):
        row_max, row_sum = start, F(0)
        for x in row:
            new_max = max(row_max, x)
            row_sum = row_sum * np.exp(row_max - new_max) + np.exp(x - new_max)
            row_max = new_max
        for j, x in enumerate(row):
            y[i, j] = np.exp(x - row_max) / row_sum
    return y


def online_softmax(start=-3e38):
    """One pass for the maximum and the sum (Milakov and Gimelshein, 2018)."""
    return lambda x: _online(_rows(x), F(start)).reshape(x.shape), None


def _rows(x):
    return np.ascontiguousarray(x).reshape(-1, x.shape[-1])


def log_softmax(row_sum=pairwise):
    def forward(x):
        shifted = x - max_of_rows(x)
        return shifted - np.log(row_sum(np.exp(shifted)))

    return forward, lambda dy, x: (dy - np.exp(forward(x)) * row_sum(dy),)


def cross_entropy(row_sum=pairwise, ignored=None, log_p=None, count=np.sum, mass=None):
    log_p, mass = log_p or log_softmax(row_sum)[0], mass or row_sum

    def dense_target(x, target):
        if target.dtype == F:
            return target, F(x[..., 0].size)
        one_hot = (np.arange(x.shape[-1]) == target[..., None]).astype(F)
        return one_hot, F(max(count(target != ignored), 1))

    def forward(x, target):
        t, divisor = dense_target(x, target)
        return -row_sum(row_sum(np.where(t != 0, t * log_p(x), F(0))).ravel())[0] / divisor

    def backward(dy, x, target):
        t, divisor = dense_target(x, target)
        return (np.exp(log_p(x)) * mass(t) - t) * (dy / divisor), None

    return forward, backward


def two_pass(row_sum):
    def moments(x):
        mean = row_sum(x) / F(x.shape[-1])
        return mean, row_sum((x - mean) ** 2) / F(x.shape[-1])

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
    """The mean and the variance in one pass, without cancellation (Welford, 1962)."""
    return _welford(_rows(x)).reshape(2, *x.shape[:-1], 1)


def layer_norm(row_sum=pairwise, moments=None, std=lambda variance: np.sqrt(variance + F(1e-5))):
    def normalized(x):
        mean, variance = (moments or two_pass(row_sum))(x)
        return (x - mean) / std(variance), std(variance)

    def backward(dy, x, weight, bias):
        (normal, spread), g, n = normalized(x), dy * weight, F(x.shape[-1])
        dx = (g - row_sum(g) / n - normal * (row_sum(g * normal) / n)) / spread
        return dx, down_columns(row_sum, dy * normal), down_columns(row_sum, dy)

    return lambda x, weight, bias: normalized(x)[0] * weight + bias, backward


def rms_norm(row_sum=pairwise, root=lambda square: np.sqrt(square + F(1e-6))):
    def backward(dy, x, weight):
        rms, g = root(row_sum(x * x) / F(x.shape[-1])), dy * weight
        dx = g / rms - x * (row_sum(g * x) / F(x.shape[-1])) / rms**3
        return dx, down_columns(row_sum, dy * x / rms)

    return lambda x, weight: x / root(row_sum(x * x) / F(x.shape[-1])) * weight, backward


def sum_reduction(row_sum=pairwise, mean=False):
    """For options={"axis": -1}."""

    def divisor(x):
        return F(x.shape[-1] if mean else 1)

    def backward(dy, x):
        return (np.repeat(dy[..., None], x.shape[-1], -1) / divisor(x),)

    return lambda x: row_sum(x)[..., 0] / divisor(x), backward


def max_reduction(row_max=max_of_rows, tie_count=lambda ties: ties.sum(-1, keepdims=True)):
    def backward(dy, x):
        ties = (x == row_max(x)).astype(F)
        return (dy[..., None] * ties / tie_count(ties),)

    return lambda x: row_max(x)[..., 0], backward


def linear(row_sum=pairwise, operand=lambda x: x):
    def product(a, b):
        """a @ b.T, term by term."""
        return np.stack([row_sum(operand(a) * operand(row))[..., 0] for row in b], -1)

    def backward(dy, x, weight, bias):
        dweight = product(_rows(dy).T, _rows(x).T) if x.shape[-1] < 300 else None
        if dweight is None:  # few rows, and so short sums
            return (
                operand(dy) @ operand(weight),
                operand(_rows(dy)).T @ operand(_rows(x)),
                dy.sum(0),
            )
        return product(dy, weight.T), dweight, down_columns(row_sum, dy)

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
    f"{layer} {options.get('op', '')}, {order}".replace(" ,", ","): (layer, options, build(row_sum))
    for order, row_sum in SUMS.items()
    for layer, options, build in [
        ("softmax", {}, softmax),
        ("log_softmax", {}, log_softmax),
        ("softmax_cross_entropy", {}, cross_entropy),
        ("layer_norm", {}, layer_norm),
        ("rms_norm", {}, rms_norm),
        ("reduction", ROWS | {"op": "sum"}, sum_reduction),
        ("reduction", ROWS | {"op": "mean"}, lambda row_sum: sum_reduction(row_sum, mean=True)),
        ("linear", {}, linear),
    ]
} | {
    "softmax, online": ("softmax", {}, online_softmax()),
    "softmax, base 2": ("softmax", {}, base_two_softmax()),
    "layer_norm, Welford": ("layer_norm", {}, layer_norm(moments=welford)),
    "ignored labels": ("softmax_cross_entropy", {"ignore_label": -1}, cross_entropy(ignored=-1)),
    "reduction max": ("reduction", ROWS | {"op": "max"}, max_reduction()),
    "dropout": ("dropout", {}, dropout()),
    "dropout, rare": ("dropout", {"p": 0.01}, dropout(0.01)),
    "attention": ("attention", {"causal": True}, attention(causal=True)),
    "grn": ("grn", {}, grn()),
    "softmax, SciPy": ("softmax", {}, (lambda x: special.softmax(x, -1), None)),
    "log_softmax, SciPy": ("log_softmax", {}, (lambda x: special.log_softmax(x, -1), None)),
    "sigmoid, SciPy": ("sigmoid", {}, (special.expit, None)),
    "gelu, SciPy": ("gelu", {}, (lambda x: x * special.ndtr(x), None)),
}
