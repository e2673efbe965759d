"""Long short-term memory (Hochreiter and Schmidhuber, 1997).

At each time step two Linear layers, one of the input and one of the state h, add up to four gates
i, f, g and o, which lie side by side in that order. Then the *cell* updates the state:

    c = sigmoid(f) * c + sigmoid(i) * tanh(g)        forget gate, input gate and candidate
    h = sigmoid(o) * tanh(c)                         output gate

Only the projection of h has to wait for the step before. The projection of the input, and each
weight's gradient, is one large product over all the steps (Appleyard, Kočiský and Blunsom, 2016).
"""

import numpy as np

from refnet.cpu.linear import linear_backward, linear_forward
from refnet.cpu.primitives import Array
from refnet.cpu.sigmoid import sigmoid_backward, sigmoid_forward
from refnet.cpu.tanh import tanh_backward, tanh_forward

__all__ = ["lstm_backward", "lstm_forward"]


def lstm_forward(
    x: Array, h: Array, c: Array, weight_ih: Array, weight_hh: Array, bias_ih: Array, bias_hh: Array
) -> tuple[Array, Array, Array, tuple[Array, ...]]:
    """y, the last h and c, and the history: each step's gates, and the h and c that it was given.

    x: (batch, steps, features). h, c: (batch, hidden). y: (batch, steps, hidden).
    weight_ih: (4 * hidden, features). weight_hh: (4 * hidden, hidden). The biases: (4 * hidden,).
    """
    (batch, steps, features), hidden = x.shape, h.shape[1]
    gates = linear_forward(x.reshape(-1, features), weight_ih, bias_ih)
    gates = gates.reshape(batch, steps, 4 * hidden)
    hs, cs = [h], [c]
    for step in range(steps):
        gates[:, step] += linear_forward(h, weight_hh, bias_hh)
        h, c = _cell_forward(gates[:, step], c)
        hs.append(h)
        cs.append(c)
    all_h, all_c = np.stack(hs, axis=1), np.stack(cs, axis=1)
    return all_h[:, 1:], h, c, (gates, all_h[:, :-1], all_c[:, :-1])


def _cell_forward(gates: Array, c_before: Array) -> tuple[Array, Array]:
    i, f, g, o = _split_gates(gates)
    c = sigmoid_forward(f) * c_before + sigmoid_forward(i) * tanh_forward(g)
    return sigmoid_forward(o) * tanh_forward(c), c


def lstm_backward(
    dy: Array,
    dh: Array,
    dc: Array,
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    history: tuple[Array, ...],
) -> tuple[Array, ...]:
    """The gradients of the forward pass's seven arguments, by backpropagation through time.

    dy: (batch, steps, hidden). dh, dc: (batch, hidden), for the last h and c.
    """
    (_, steps, features), hidden = x.shape, dh.shape[1]
    gates, h_before, c_before = history
    dgates = np.zeros_like(gates)
    for step in reversed(range(steps)):
        dstep, dc = _cell_backward(dy[:, step] + dh, dc, gates[:, step], c_before[:, step])
        dgates[:, step] = dstep
        dh = dstep @ weight_hh

    dgates = dgates.reshape(-1, 4 * hidden)
    dx, dweight_ih, dbias = linear_backward(
        dgates, x.reshape(-1, features), weight_ih, has_bias=True
    )
    dweight_hh = dgates.T @ h_before.reshape(-1, hidden)
    assert dbias is not None
    return dx.reshape(x.shape), dh, dc, dweight_ih, dweight_hh, dbias, dbias.copy()


def _cell_backward(dh: Array, dc: Array, gates: Array, c_before: Array) -> tuple[Array, Array]:
    i, f, g, o = _split_gates(gates)
    input_gate, forget_gate, candidate = sigmoid_forward(i), sigmoid_forward(f), tanh_forward(g)
    c = forget_gate * c_before + input_gate * candidate

    do = sigmoid_backward(dh * tanh_forward(c), o)
    dc = dc + tanh_backward(dh * sigmoid_forward(o), c)
    di = sigmoid_backward(dc * candidate, i)
    df = sigmoid_backward(dc * c_before, f)
    dg = tanh_backward(dc * input_gate, g)
    return np.concatenate([di, df, dg, do], axis=1), dc * forget_gate


def _split_gates(gates: Array) -> list[Array]:
    hidden = gates.shape[1] // 4
    return [gates[:, gate * hidden : (gate + 1) * hidden] for gate in range(4)]
