from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refnet._util.dtypes import as_dtype
from refnet.layers.rotary import RotaryEmbedding
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.known_bugs import KnownBug, gives, other_options
from refnet.testing.sizes import LARGEST_TESTED
from refnet.testing.spec import Benchmark, Docs, Example, Labels, Peers, Spec

# Each is odd, and just past the whole numbers that bfloat16, float16, int16 or uint16 can hold.
LATE_POSITIONS = [257, 2049, 32_769, 65_537]


def examples(rows: int, cols: int) -> Iterator[Example]:
    yield Example("halves", [(2, 2, rows, 16)])
    options = {"base": 100.0, "interleaved": True}
    yield Example("interleaved", [(2, 2, rows, 6), Labels((2, rows), 50)], options)


def other_positions(request: CaseRequest) -> Iterator[CaseInputs]:
    def at(case: CaseInputs, positions: np.ndarray) -> CaseInputs:
        return case._replace(inputs=(*case.inputs, positions))

    widths = [{"features": n} for n in (2, 8, 64, 80, 128)]
    # As when sequences are packed, or a tree is decoded. The last is one step of decoding.
    for case in request.draw("positions", *widths, {"time": 1}):
        yield at(case, case.rng.integers(1, 100, case.sizes["time"]))
    for case in request.draw("own-positions", *widths):
        yield at(case, case.rng.integers(100, size=(case.sizes["batch"], case.sizes["time"])))
    for start in LATE_POSITIONS:
        for case in request.draw("late", *widths, key=start):
            yield at(case, start + np.arange(case.sizes["time"]))._replace(tags=("positions",))


def from_zero(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    yield case._replace(inputs=(*case.inputs, np.arange(case.sizes["time"]))[:2])


INPUTS = Inputs(
    "batch heads time features",
    without=["long-sum", "many-rows", "huge"],
    largest={"batch": 129, "heads": 129, "time": 32_769, "features": 1026},
    usual={"batch": 2, "heads": 3},
    rules=lambda request: {"features": range(2, LARGEST_TESTED, 2)},
    extra=other_positions,
    finish=from_zero,
)


def rotated(layer: RotaryEmbedding, x: Any, angles: Any) -> Any:
    pairs = x.shape[-1] // 2
    first, second = np.s_[0::2, 1::2] if layer.interleaved else np.s_[:pairs, pairs:]
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles.astype(np.float64))
    y = np.empty(x.shape)
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def with_angles(hint: str, angles: Callable[[Any, Any], Any]) -> KnownBug:
    """The bug of taking angles(positions, frequencies) in place of their product."""

    def formula(layer: RotaryEmbedding, x: Any, positions: Any) -> Any:
        frequencies = layer.base ** -(np.arange(0, x.shape[-1], 2) / x.shape[-1])
        positions = positions[:, None] if positions.ndim == 1 else positions[:, None, :, None]
        return rotated(layer, x, angles(positions, frequencies))

    return gives(hint, formula)


def rounded_to(dtype: str) -> Iterator[KnownBug]:
    def narrow(x: Any) -> Any:
        return x.astype(as_dtype(dtype)).astype(np.float64)

    advice = f"rounded to {dtype}: compute the angles in float32."
    yield with_angles(f"angles that are {advice}", lambda p, f: narrow(p * f))
    yield with_angles(f"positions that are {advice}", lambda p, f: narrow(p) * f)
    yield with_angles(f"frequencies that are {advice}", lambda p, f: p * narrow(f))
    yield with_angles(
        f"positions, frequencies and angles that are all {advice}",
        lambda p, f: narrow(narrow(p) * narrow(f)),
    )


def in_torch(
    torch: Any, layer: RotaryEmbedding, params: dict[str, Any], x: Any, positions: Any = None
) -> Any:
    """PyTorch has no such function. This multiplies by complex numbers, as Meta's Llama does."""
    *_, time, features = x.shape
    wide = {"dtype": torch.promote_types(x.dtype, torch.float32), "device": x.device}
    positions = torch.arange(time, **wide) if positions is None else positions
    frequencies = layer.base ** -(torch.arange(0, features, 2, **wide) / features)
    angles = positions[..., None] * frequencies
    angles = angles[:, None] if positions.ndim == 2 else angles
    axis = -1 if layer.interleaved else -2
    a, b = x.to(**wide).unflatten(-1, (-1, 2) if layer.interleaved else (2, -1)).unbind(axis)
    turned = torch.complex(a, b) * torch.polar(torch.ones_like(angles), angles)
    return torch.stack([turned.real, turned.imag], axis).flatten(-2).to(x.dtype)


def from_onnx(
    device: str,
    x: Any,
    cos: Any,
    sin: Any,
    position_ids: Any = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Any:
    """ONNX's cases fill `cos` and `sin` with random numbers, so they test the pairs and the signs.

    With a base of 1, position 1 turns every pair by one radian. That gives x turned by a right
    angle, and the node's output is `cos` times x, plus `sin` times that.
    """
    heads = x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], num_heads, -1)
    y = heads.astype(np.float64)
    part = y[..., : rotary_embedding_dim or None]
    layer = RotaryEmbedding(1, bool(interleaved)).on(device)
    turned = np.asarray(layer(part, np.ones(part.shape[-2], int)))
    at_right_angle = (turned - np.cos(1) * part) / np.sin(1)

    def for_each_feature(table: Any) -> Any:
        table = (table if position_ids is None else table[position_ids])[:, :, None]
        return np.repeat(table, 2, axis=-1) if interleaved else np.tile(table, 2)

    part[...] = for_each_feature(cos) * part + for_each_feature(sin) * at_right_angle
    return (y.swapaxes(1, 2) if x.ndim == 4 else y.reshape(x.shape)).astype(x.dtype)


SPEC = Spec(
    name="rotary",
    docs=Docs(pytorch="transformers' `apply_rotary_pos_emb`", flops="3 an element"),
    targets=[1],
    inputs=INPUTS,
    known_bugs=[
        *other_options("interleaved", True, False),
        *other_options("base", 1e4, 1e5, 5e5, 1e6),
        with_angles("rotating the other way: is the sign of sin wrong?", lambda p, f: -p * f),
        with_angles("positions that start from 1: the first is 0.", lambda p, f: (p + 1) * f),
        with_angles(
            "the positions 0, 1, 2 and so on: is the argument `positions` ignored?",
            lambda p, f: np.arange(p.shape[-2])[:, None] * f,
        ),
        with_angles(
            "the frequencies base ** (-i / features): the exponent is -2i / features.",
            lambda p, f: p * np.sqrt(f),
        ),
        *rounded_to("bfloat16"),
        *rounded_to("float16"),
        gives(
            "rotating dy forward: the backward pass rotates by the opposite angles.",
            lambda layer, dy, x, positions: layer(dy, positions),
            tensor="d input 0",
        ),
    ],
    examples=examples,
    peers=Peers(
        torch=in_torch,
        from_onnx={"RotaryEmbedding": from_onnx},
    ),
    benchmark=Benchmark(
        inputs=lambda layer, shape: [(*shape[:-1], shape[-1] + shape[-1] % 2)],  # whole pairs
        max_steps=512,
        backward_reads_input=lambda layer: False,
    ),
)
