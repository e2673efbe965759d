"""Operations that refnet does not have: each as an Op, and as PyTorch computes it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from refnet.testing import Op

NAMES = ["swiglu", "add and norm", "rotary", "attention", "token losses", "scan", "convolution"]


def add_and_norm(x, residual, weight):
    h = x + residual
    return h / np.sqrt(np.mean(h * h, -1, keepdims=True) + 1e-6) * weight, h


def rotary(x):
    time, features = x.shape[-2:]
    theta = np.arange(time)[:, None] * 10_000.0 ** (-np.arange(0, features, 2) / features)
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate(
        [a * np.cos(theta) - b * np.sin(theta), a * np.sin(theta) + b * np.cos(theta)], -1
    )


def attention(q, k, v):
    scores = np.einsum("bqf,bkf->bqk", q, k) / np.sqrt(q.shape[-1])
    return special.softmax(scores, axis=-1) @ v


def token_losses(logits, labels):
    return special.logsumexp(logits, axis=1) - logits[np.arange(len(labels)), labels]


def scan(decay, x):
    states = [0]
    for step in range(len(x)):
        states.append(decay[step] * states[-1] + x[step])
    return np.stack(states[1:])


def causal_convolution(x, weight):
    windows = sliding_window_view(np.pad(x, [(0, 0), (3, 0)]), 4, axis=-1)
    return np.einsum("ctk,ck->ct", windows, weight)


def with_pytorch(torch):
    functional = torch.nn.functional

    def turned(x):
        time, half = x.shape[-2], x.shape[-1] // 2
        theta = torch.outer(torch.arange(time), 1 / 10_000 ** (torch.arange(half) / half))
        y = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(theta), theta)
        return torch.cat([y.real, y.imag], -1)

    def scanned(decay, x):
        states = [0]
        for a, b in zip(decay, x, strict=True):
            states.append(a * states[-1] + b)
        return torch.stack(states[1:])

    pairs = [
        (
            Op(lambda a, b: a / (1 + np.exp(-a)) * b, "rows n, rows n"),
            lambda a, b: functional.silu(a) * b,
        ),
        (
            Op(add_and_norm, "rows n, rows n, n"),
            lambda x, r, w: (functional.rms_norm(x + r, w.shape, w, 1e-6), x + r),
        ),
        (Op(rotary, "heads time 2*half"), turned),
        (Op(attention, "b q f, b k f, b k v"), functional.scaled_dot_product_attention),
        (
            Op(token_losses, "rows classes, rows: index below classes"),
            lambda logits, labels: functional.cross_entropy(logits, labels, reduction="none"),
        ),
        (Op(scan, "time n: 0 to 1, time n"), scanned),
        (
            Op(causal_convolution, "channels time, channels 4"),
            lambda x, w: functional.conv1d(functional.pad(x, (3, 0)), w[:, None], groups=len(w)),
        ),
    ]
    return dict(zip(NAMES, pairs, strict=True))
