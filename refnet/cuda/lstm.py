"""Long short-term memory.

At each time step two Linear layers, one of the input and one of the state h, add up to four gates
i, f, g and o, which lie side by side in that order. Then the *cell* updates the state:

    c = sigmoid(f) * c + sigmoid(i) * tanh(g)        forget some, and let some in
    h = sigmoid(o) * tanh(c)                         show some

Only the state's share of the gates has to wait for the step before. The input's share, and every
weight's gradient, is one large product over all the steps.
"""

from typing import NamedTuple

from refnet._dtypes import compute_type
from refnet.cuda.linear import linear_backward, linear_forward
from refnet.cuda.matmul import matmul
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.convert import cast_all
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, device_function, math
from refnet.cuda.runtime.shares import launch_each, thread_index
from refnet.cuda.sigmoid import sigmoid, sigmoid_slope
from refnet.cuda.tanh import tanh_slope

__all__ = ["lstm_backward", "lstm_forward"]

History = tuple[Buffer, Buffer, Buffer]


class Clock(NamedTuple):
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
    """y, the last h and c, and the history: each step's gates, and its h and c beforehand.

    x: (batch, steps, features). h, c: (batch, hidden). y: (batch, steps, hidden).
    weight_ih: (4 * hidden, features). weight_hh: (4 * hidden, hidden). The biases: (4 * hidden,).
    """
    (batch, steps, features), hidden = x.shape, h.shape[1]
    # A state in float16 would be rounded again at every step.
    storage, real = x.dtype, compute_type(x.dtype)
    x, h, c, weight_ih, weight_hh, bias_ih, bias_hh = cast_all(
        real, x, h, c, weight_ih, weight_hh, bias_ih, bias_hh
    )

    gates = linear_forward(x.reshape(-1, features), weight_ih, bias_ih)
    y, h_before, c_before = (empty((batch, steps, hidden), real) for _ in range(3))
    history = (gates.reshape(batch, steps, 4 * hidden), h_before, c_before)
    for step in range(steps):
        from_state = linear_forward(h, weight_hh, bias_hh)
        state, h, c = (h, c), empty_like(h), empty_like(c)
        clock = Clock(step, steps, batch, hidden)
        launch_each(_cell_forward, h.size, clock, from_state, state, history, y, h, c)
    y, h, c = cast_all(storage, y, h, c)
    return y, h, c, history


@cuda.jit
def _cell_forward(
    clock: Clock,
    from_state: Buffer,
    state: tuple[Buffer, Buffer],
    history: History,
    y: Buffer,
    new_h: Buffer,
    new_c: Buffer,
) -> None:
    """The whole cell in one launch. A step is little work, so each unit gets its own thread."""
    if thread_index() >= clock.batch * clock.hidden:
        return
    unit, unit_gates, in_time, in_time_gates = _offsets(clock)
    gates, h_before, c_before = history

    i, f, g, o = _load_four(gates, in_time_gates, clock)
    more_i, more_f, more_g, more_o = _load_four(from_state, unit_gates, clock)
    i, f, g, o = i + more_i, f + more_f, g + more_g, o + more_o
    old_h, old_c = state[0][unit], state[1][unit]
    _store_four(gates, in_time_gates, clock, i, f, g, o)
    h_before[in_time], c_before[in_time] = old_h, old_c

    c = sigmoid(f) * old_c + sigmoid(i) * math.tanh(g)
    h = sigmoid(o) * math.tanh(c)
    y[in_time], new_h[unit], new_c[unit] = h, h, c


def lstm_backward(
    dy: DeviceArray,
    dh: DeviceArray,
    dc: DeviceArray,
    x: DeviceArray,
    weight_ih: DeviceArray,
    weight_hh: DeviceArray,
    history: tuple[DeviceArray, ...],
) -> tuple[DeviceArray, ...]:
    """The gradients of the forward pass's seven arguments: its steps, from the last to the first.

    dy: (batch, steps, hidden). dh, dc: (batch, hidden), for the last h and c.
    """
    (batch, steps, features), hidden = x.shape, dh.shape[1]
    storage, real = x.dtype, compute_type(x.dtype)
    dy, dh, dc, x, weight_ih, weight_hh = cast_all(real, dy, dh, dc, x, weight_ih, weight_hh)

    gates, h_before, _ = history
    dgates, dstep = empty_like(gates), empty((batch, 4 * hidden), real)
    for step in reversed(range(steps)):
        dstate, dc = (dh, dc), empty_like(dc)
        clock = Clock(step, steps, batch, hidden)
        launch_each(_cell_backward, dc.size, clock, dy, dstate, history, dgates, dstep, dc)
        dh = matmul(dstep, weight_hh)

    dgates = dgates.reshape(-1, 4 * hidden)
    dx, dweight_ih, dbias = linear_backward(dgates, x.reshape(-1, features), weight_ih, True)
    dweight_hh = matmul(dgates, h_before.reshape(-1, hidden), transpose_a=True)
    assert dbias is not None
    return cast_all(storage, dx.reshape(x.shape), dh, dc, dweight_ih, dweight_hh, dbias, dbias)


@cuda.jit
def _cell_backward(
    clock: Clock,
    dy: Buffer,
    dstate: tuple[Buffer, Buffer],
    history: History,
    dgates: Buffer,
    dstep: Buffer,
    dc_before: Buffer,
) -> None:
    if thread_index() >= clock.batch * clock.hidden:
        return
    unit, unit_gates, in_time, in_time_gates = _offsets(clock)
    gates, _, c_before = history
    dh, dc, old_c = dy[in_time] + dstate[0][unit], dstate[1][unit], c_before[in_time]

    i, f, g, o = _load_four(gates, in_time_gates, clock)
    admitted, kept, candidate = sigmoid(i), sigmoid(f), math.tanh(g)
    c = kept * old_c + admitted * candidate

    do = dh * math.tanh(c) * sigmoid_slope(o)
    dc = dc + dh * sigmoid(o) * tanh_slope(c)
    di = dc * candidate * sigmoid_slope(i)
    df = dc * old_c * sigmoid_slope(f)
    dg = dc * admitted * tanh_slope(g)
    _store_four(dstep, unit_gates, clock, di, df, dg, do)
    _store_four(dgates, in_time_gates, clock, di, df, dg, do)
    dc_before[unit] = dc * kept


@device_function
def _offsets(clock: Clock) -> tuple[int, int, int, int]:
    """Where this thread's unit lies in an array of each of these shapes, in turn.

    (batch, hidden), (batch, 4 * hidden), (batch, steps, hidden), (batch, steps, 4 * hidden).
    """
    unit, hidden = thread_index(), clock.hidden
    sequence, column = unit // hidden, unit % hidden
    row = sequence * clock.steps + clock.step
    return unit, 4 * sequence * hidden + column, row * hidden + column, 4 * row * hidden + column


@device_function
def _load_four(gates: Buffer, at: int, clock: Clock) -> tuple[Real, Real, Real, Real]:
    hidden = clock.hidden
    return gates[at], gates[at + hidden], gates[at + 2 * hidden], gates[at + 3 * hidden]


@device_function
def _store_four(gates: Buffer, at: int, clock: Clock, i: Real, f: Real, g: Real, o: Real) -> None:
    hidden = clock.hidden
    gates[at], gates[at + hidden], gates[at + 2 * hidden], gates[at + 3 * hidden] = i, f, g, o
