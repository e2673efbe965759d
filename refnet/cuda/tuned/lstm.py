"""Long short-term memory (Hochreiter and Schmidhuber, 1997).

The plain version copies each step out of the sequence, adds the two projections in a launch of its
own, and copies the results back together. Here kernel fusion leaves two launches for each step: a
tiled product, and a cell that indexes the whole sequence's arrays directly.

At each time step two Linear layers, one of the input and one of the state h, add up to four gates
i, f, g and o, which lie side by side in that order. Then the *cell* updates the state:

    c = sigmoid(f) * c + sigmoid(i) * tanh(g)        forget gate, input gate and candidate
    h = sigmoid(o) * tanh(c)                         output gate

Only the projection of h has to wait for the step before. The projection of the input, and each
weight's gradient, is one large product over all the steps (Appleyard, Kočiský and Blunsom, 2016).
"""

from typing import NamedTuple

from refnet._util.dtypes import compute_type
from refnet.cuda.language import Real, cuda, device_function
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer
from refnet.cuda.tuned.convert import cast, cast_all
from refnet.cuda.tuned.device.elementwise import launch_each, thread_index
from refnet.cuda.tuned.linear import linear_backward
from refnet.cuda.tuned.matmul import matmul, matmul_as
from refnet.cuda.tuned.reduction import sum_rows
from refnet.cuda.tuned.sigmoid import sigmoid, sigmoid_grad
from refnet.cuda.tuned.tanh import tanh, tanh_grad

__all__ = ["lstm_backward", "lstm_forward"]

History = tuple[Buffer, Buffer, Buffer]


class TimeStep(NamedTuple):
    """The time step that a launch computes, and the sizes that it needs to index the arrays."""

    step: int
    steps: int
    batch: int
    hidden: int


def lstm_forward(
    x: DeviceArray,
    h: DeviceArray,
    c: DeviceArray,
    weight_ih: DeviceArray,
    weight_hh: DeviceArray,
    bias_ih: DeviceArray,
    bias_hh: DeviceArray,
) -> tuple[DeviceArray, DeviceArray, DeviceArray, tuple[DeviceArray, ...]]:
    """y, the last h and c, and the history: each step's gates, and the h and c that it was given.

    x: (batch, steps, features). h, c: (batch, hidden). y: (batch, steps, hidden).
    weight_ih: (4 * hidden, features). weight_hh: (4 * hidden, hidden). The biases: (4 * hidden,).
    """
    (batch, steps, features), hidden = x.shape, h.shape[1]
    # In 16 bits, c would be rounded again at every step, and small updates would be lost. h is made
    # anew at each step, and keeps the storage type, which is what tensor cores multiply.
    storage, real = x.dtype, compute_type(x.dtype)
    c = cast(c, real)

    gates = matmul_as(real, x.reshape(-1, features), weight_ih, bias_ih, transpose_b=True)
    y, h_before, c_before = (empty((batch, steps, hidden), t) for t in (storage, storage, real))
    history = (gates.reshape(batch, steps, 4 * hidden), h_before, c_before)
    for step in range(steps):
        h_projection = matmul_as(real, h, weight_hh, bias_hh, transpose_b=True)
        state, h, c = (h, c), empty_like(h), empty_like(c)
        time = TimeStep(step, steps, batch, hidden)
        launch_each(lstm_cell_forward_kernel, h.size, time, h_projection, state, history, y, h, c)
    return y, h, cast(c, storage), history


@cuda.jit
def lstm_cell_forward_kernel(
    time: TimeStep,
    h_projection: Buffer,
    state: tuple[Buffer, Buffer],
    history: History,
    y: Buffer,
    new_h: Buffer,
    new_c: Buffer,
) -> None:
    """The whole cell, fused into one kernel. A step is little work, so each unit gets a thread."""
    if thread_index() >= time.batch * time.hidden:
        return
    unit, step_gates, in_sequence, sequence_gates = _offsets(time)
    gates, h_before, c_before = history

    i, f, g, o = _load_gates(gates, sequence_gates, time)
    h_i, h_f, h_g, h_o = _load_gates(h_projection, step_gates, time)
    i, f, g, o = i + h_i, f + h_f, g + h_g, o + h_o
    old_h, old_c = state[0][unit], state[1][unit]
    _store_gates(gates, sequence_gates, time, i, f, g, o)
    h_before[in_sequence], c_before[in_sequence] = old_h, old_c

    c = sigmoid(f) * old_c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    y[in_sequence], new_h[unit], new_c[unit] = h, h, c


def lstm_backward(
    dy: DeviceArray,
    dh: DeviceArray,
    dc: DeviceArray,
    x: DeviceArray,
    weight_ih: DeviceArray,
    weight_hh: DeviceArray,
    history: tuple[DeviceArray, ...],
) -> tuple[DeviceArray, ...]:
    """The gradients of the forward pass's seven arguments, by backpropagation through time.

    dy: (batch, steps, hidden). dh, dc: (batch, hidden), for the last h and c.
    """
    (batch, steps, features), hidden = x.shape, dh.shape[1]
    storage, real = x.dtype, compute_type(x.dtype)
    dy, dh, dc = cast_all(real, dy, dh, dc)

    gates, h_before = history[:2]
    dgates, dstep = empty_like(gates), empty((batch, 4 * hidden), storage)
    for step in reversed(range(steps)):
        dstate, dc = (dh, dc), empty_like(dc)
        time = TimeStep(step, steps, batch, hidden)
        launch_each(
            lstm_cell_backward_kernel, dc.size, time, dy, dstate, history, dgates, dstep, dc
        )
        dh = matmul_as(real, dstep, weight_hh)

    dbias = sum_rows(dgates.reshape(1, -1, 4 * hidden), storage).reshape(-1)
    dgates = cast(dgates, storage).reshape(-1, 4 * hidden)
    dx, dweight_ih, _ = linear_backward(dgates, x.reshape(-1, features), weight_ih, has_bias=False)
    dweight_hh = matmul(dgates, h_before.reshape(-1, hidden), transpose_a=True)
    return cast_all(storage, dx.reshape(x.shape), dh, dc, dweight_ih, dweight_hh, dbias, dbias)


@cuda.jit
def lstm_cell_backward_kernel(
    time: TimeStep,
    dy: Buffer,
    dstate: tuple[Buffer, Buffer],
    history: History,
    dgates: Buffer,
    dstep: Buffer,
    dc_before: Buffer,
) -> None:
    if thread_index() >= time.batch * time.hidden:
        return
    unit, step_gates, in_sequence, sequence_gates = _offsets(time)
    gates, _, c_before = history
    dh, dc, old_c = dy[in_sequence] + dstate[0][unit], dstate[1][unit], c_before[in_sequence]

    i, f, g, o = _load_gates(gates, sequence_gates, time)
    input_gate, forget_gate, candidate = sigmoid(i), sigmoid(f), tanh(g)
    c = forget_gate * old_c + input_gate * candidate

    do = sigmoid_grad(dh * tanh(c), o)
    dc = dc + tanh_grad(dh * sigmoid(o), c)
    di = sigmoid_grad(dc * candidate, i)
    df = sigmoid_grad(dc * old_c, f)
    dg = tanh_grad(dc * input_gate, g)
    _store_gates(dstep, step_gates, time, di, df, dg, do)
    _store_gates(dgates, sequence_gates, time, di, df, dg, do)
    dc_before[unit] = dc * forget_gate


@device_function
def _offsets(time: TimeStep) -> tuple[int, int, int, int]:
    """The offset of this thread's hidden unit in an array of each of these four shapes.

    (batch, hidden), (batch, 4 * hidden), (batch, steps, hidden), (batch, steps, 4 * hidden).
    """
    unit, hidden = thread_index(), time.hidden
    sequence, column = unit // hidden, unit % hidden
    row = sequence * time.steps + time.step
    return unit, 4 * sequence * hidden + column, row * hidden + column, 4 * row * hidden + column


@device_function
def _load_gates(gates: Buffer, at: int, time: TimeStep) -> tuple[Real, Real, Real, Real]:
    hidden = time.hidden
    return gates[at], gates[at + hidden], gates[at + 2 * hidden], gates[at + 3 * hidden]


@device_function
def _store_gates(
    gates: Buffer, at: int, time: TimeStep, i: Real, f: Real, g: Real, o: Real
) -> None:
    hidden = time.hidden
    gates[at], gates[at + hidden], gates[at + 2 * hidden], gates[at + 3 * hidden] = i, f, g, o
