from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.layers.dropout import Dropout
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.sizes import ROWS_AND_WIDTH
from refnet.testing.spec import Benchmark, Docs, Example, Spec, UnsupportedNode


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    """No input is 0, so that the mask can be read from the output."""
    for kind, _, x in request.rows():
        if kind != "huge":  # a huge case repeats its rows, and a mask must not repeat
            yield CaseInputs(kind, x.shape[-1], (x + np.copysign(0.5, x),))
    for n in (64, 4099):
        yield CaseInputs("seed", n, (np.ones((4, n)),))


def from_onnx(device: str, x: Any, ratio: Any = 0.5, train: Any = False, seed: Any = None) -> Any:
    if train and ratio:
        raise UnsupportedNode("a mask from another generator")
    return Dropout(float(ratio)).on(device)(x, train=bool(train))


SPEC = Spec(
    name="dropout",
    docs=Docs(pytorch="`F.dropout`", caffe="`Dropout`", flops="1 an element"),
    draws_mask=True,
    examples=lambda rows, cols: [Example("", [(2, rows, 5)], {"p": 0.3})],
    cases=cases,
    sizes=ROWS_AND_WIDTH,
    torch=lambda torch, layer, params, x: torch.nn.functional.dropout(x, layer.p),
    from_onnx={"Dropout": from_onnx},
    benchmark=Benchmark(backward_reads_input=lambda layer: False),
)
