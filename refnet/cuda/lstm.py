"""Long short-term memory. The host goes through the steps, and a thread takes one hidden unit.

Every unit needs the whole of the last step's h, and blocks cannot wait for one another. So each
step has launches of its own.
"""

import math

from numba import cuda

from refnet.cuda.arithmetic import add, scale
from refnet.cuda.arrange import concatenate, split
from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.linear import linear_backward, linear_forward
from refnet.cuda.matmul import matmul
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.sigmoid import sigmoid, sigmoid_derivative
from refnet.cuda.tanh import tanh_derivative

__all__ = ["lstm_backward", "lstm_forward"]


def lstm_forward(
    x: DeviceArray,
    h: DeviceArray,
    c: DeviceArray,
    weight_ih: DeviceArray,
    weight_hh: DeviceArray,
    bias_ih: DeviceArray,
    bias_hh: DeviceArray,
) -> tuple[DeviceArray, DeviceArray, DeviceArray, tuple[DeviceArray, ...]]:
    (batch, steps, features), hidden = x.shape, h.shape[1]
    from_x = linear_forward(x.reshape(-1, features), weight_ih, bias_ih)
    from_x = from_x.reshape(batch, steps, 4 * hidden)
    if steps == 0:
        nothing = empty((batch, 0, hidden), x.dtype)
        return nothing, h, c, (from_x, nothing, nothing)
    gates, hs, cs = [], [h], [c]
    for from_step in _unstack(from_x):
        gates.append(add(from_step, linear_forward(hs[-1], weight_hh, bias_hh)))
        h, c = empty_like(h), empty_like(c)
        blocks, threads = cover(hidden, batch)
        launch(lstm_cell_forward_kernel)[blocks, threads](gates[-1], cs[-1], h, c)
        hs.append(h)
        cs.append(c)
    return _stack(hs[1:]), h, c, (_stack(gates), _stack(hs[:-1]), _stack(cs[:-1]))


@cuda.jit
def lstm_cell_forward_kernel(gates: Array, c_before: Array, h: Array, c: Array) -> None:
    """One thread updates one hidden unit of one sequence."""
    batch, hidden = c.shape
    unit, n = cuda.grid(2)
    if n < batch and unit < hidden:
        i, f, g, o = gates[n, unit::hidden]
        c[n, unit] = sigmoid(f) * c_before[n, unit] + sigmoid(i) * math.tanh(g)
        h[n, unit] = sigmoid(o) * math.tanh(c[n, unit])


def lstm_backward(
    dy: DeviceArray,
    dh: DeviceArray,
    dc: DeviceArray,
    x: DeviceArray,
    weight_ih: DeviceArray,
    weight_hh: DeviceArray,
    history: tuple[DeviceArray, ...],
) -> tuple[DeviceArray, ...]:
    (batch, steps, features), hidden = x.shape, dh.shape[1]
    gates, h_before, c_before = history
    dys, gates_at, c_before_at = _unstack(dy), _unstack(gates), _unstack(c_before)
    dgates_at = [empty_like(gates_of_step) for gates_of_step in gates_at]
    for step in reversed(range(steps)):
        dc_after, dc = dc, empty_like(dc)
        blocks, threads = cover(hidden, batch)
        launch(lstm_cell_backward_kernel)[blocks, threads](
            add(dys[step], dh), dc_after, gates_at[step], c_before_at[step], dgates_at[step], dc
        )
        dh = matmul(dgates_at[step], weight_hh)

    dgates = (_stack(dgates_at) if steps else gates).reshape(-1, 4 * hidden)
    dx, dweight_ih, dbias = linear_backward(
        dgates, x.reshape(-1, features), weight_ih, has_bias=True
    )
    dweight_hh = matmul(dgates, h_before.reshape(-1, hidden), transpose_a=True)
    assert dbias is not None
    return dx.reshape(x.shape), dh, dc, dweight_ih, dweight_hh, dbias, scale(dbias, 1.0)  # a copy


@cuda.jit
def lstm_cell_backward_kernel(
    dh: Array, dc_after: Array, gates: Array, c_before: Array, dgates: Array, dc_before: Array
) -> None:
    """One thread computes the gradients of one hidden unit's four gates, and of its old c."""
    batch, hidden = dh.shape
    unit, n = cuda.grid(2)
    if n < batch and unit < hidden:
        i, f, g, o = gates[n, unit::hidden]
        input_gate, forget_gate, candidate = sigmoid(i), sigmoid(f), math.tanh(g)
        c = forget_gate * c_before[n, unit] + input_gate * candidate

        do = dh[n, unit] * math.tanh(c) * sigmoid_derivative(o)
        dc = dc_after[n, unit] + dh[n, unit] * sigmoid(o) * tanh_derivative(c)
        di = dc * candidate * sigmoid_derivative(i)
        df = dc * c_before[n, unit] * sigmoid_derivative(f)
        dg = dc * input_gate * tanh_derivative(g)
        for gate, gradient in enumerate((di, df, dg, do)):
            dgates[n, gate * hidden + unit] = gradient
        dc_before[n, unit] = dc * forget_gate


def _unstack(x: DeviceArray) -> list[DeviceArray]:
    """(batch, steps, width) as a (batch, width) array for each step."""
    batch, steps, width = x.shape
    return [part.reshape(batch, width) for part in split(x, (1,) * steps)]


def _stack(steps: list[DeviceArray]) -> DeviceArray:
    return concatenate(*(x.reshape(len(x), 1, x.shape[1]) for x in steps))
