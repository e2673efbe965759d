from typing import Any

import numpy as np

from refnet.cpu.silu import silu_forward
from refnet.layers.swiglu import SwiGLU
from refnet.testing.cases.request import Inputs
from refnet.testing.conventions import TAILS
from refnet.testing.known_bugs import gives
from refnet.testing.spec import Benchmark, Docs, Example, Peers, Spec


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def from_onnx(device: str, gate: Any, up: Any, alpha: float = 1.0) -> Any:
    """ONNX's gate is x * sigmoid(alpha * x), which is silu(alpha * x) / alpha."""
    return SwiGLU().on(device)(gate * alpha, up / alpha)


SPEC = Spec(
    name="swiglu",
    docs=Docs(pytorch="`F.silu(gate) * up`", flops="5 an output"),
    inputs=Inputs("... width, ... width", ("tails", "kink", "overflow", "negative")),
    conventions=[TAILS],
    known_bugs=[
        gives(
            "silu(up) * gate: are the two arguments exchanged?",
            lambda layer, gate, up: silu_forward(up) * gate,
        ),
        gives(
            "sigmoid(gate) * up, which is the plain GLU: is the factor `gate` left out?",
            lambda layer, gate, up: sigmoid(gate) * up,
        ),
        gives(
            "taking sigmoid(gate) as the SiLU's slope: is gate * sigmoid'(gate) left out?",
            lambda layer, dy, gate, up: dy * up * sigmoid(gate),
            tensor="d input 0",
        ),
    ],
    examples=lambda rows, cols: [Example("", [(2, rows, 5), (2, rows, 5)])],
    peers=Peers(
        torch=lambda torch, layer, params, gate, up: torch.nn.functional.silu(gate) * up,
        from_onnx={"SwiGLU": from_onnx},
    ),
    benchmark=Benchmark(inputs=lambda layer, shape: [shape, shape]),
)
