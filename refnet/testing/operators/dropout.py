from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.layers.dropout import Dropout
from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.spec import Benchmark, Docs, Example, Peers, Spec, UnsupportedNode


def away_from_zero(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """No input is 0, so that the mask can be read from the output."""
    yield case._replace(inputs=tuple(x + np.copysign(0.5, x) for x in case.inputs))


INPUTS = Inputs(
    "... width",
    without=["huge"],  # A huge case repeats its rows, and a mask must not repeat.
    extra=lambda request: request.draw("seed", *({"rows": 4, "width": n} for n in (64, 4099))),
    finish=away_from_zero,
)


def from_onnx(device: str, x: Any, ratio: Any = 0.5, train: Any = False, seed: Any = None) -> Any:
    if train and ratio:
        raise UnsupportedNode("a mask from another generator")
    return Dropout(float(ratio)).on(device)(x, train=bool(train))


SPEC = Spec(
    name="dropout",
    docs=Docs(pytorch="`F.dropout`", caffe="`Dropout`", flops="1 an element"),
    draws_mask=True,
    inputs=INPUTS,
    examples=lambda rows, cols: [Example("", [(2, rows, 5)], {"p": 0.3})],
    peers=Peers(
        torch=lambda torch, layer, params, x: torch.nn.functional.dropout(x, layer.p),
        from_onnx={"Dropout": from_onnx},
    ),
    benchmark=Benchmark(backward_reads_input=lambda layer: False),
)
