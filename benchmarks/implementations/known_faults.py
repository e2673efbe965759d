"""Faults seen in other libraries, each with an input that is small enough to work out by hand."""

from math import log, nan, sqrt
from typing import NamedTuple

import numpy as np

import refnet
from benchmarks.implementations import libraries
from refnet.testing import check_implementation
from refnet.testing.numerics.precision import is_float

ADAPTERS = {
    "torch": libraries.pytorch,
    "onnxruntime": libraries.onnx_runtime,
    "cv2": libraries.opencv,
}


class KnownFault(NamedTuple):
    library: str
    what: str  # its name in the adapter
    dtype: str
    kind: str  # of the cases that show it
    tensor: str
    layer: refnet.Layer
    inputs: tuple
    right: object
    dy: object = None

    def by_refnet(self):
        layer = self.layer.astype(float)
        y, cache = layer.forward(*self.inputs)
        dinputs, grads = layer.backward(np.ones_like(y) if self.dy is None else self.dy, cache)
        return {"output": y, "d input 0": dinputs[0]}.get(self.tensor, grads.get(self.tensor[2:]))


MAX, NORM, LOSS = refnet.Reduction("max", -1), refnet.LayerNorm, refnet.SoftmaxCrossEntropy()
CE = "softmax_cross_entropy"

KNOWN_FAULTS = [
    # The mean is 10,001.5 and the variance 1.25.
    KnownFault(
        *("cv2", "layer_norm", "float32", "large-mean", "output", NORM(4)),
        inputs=([[10_000, 10_001, 10_002, 10_003]],),
        right=[np.array([-1.5, -0.5, 0.5, 1.5]) / sqrt(1.25)],
    ),
    # log(1 + exp(-88)) is 6e-39.
    KnownFault(
        *("cv2", "log_softmax", "float32", "wide-range", "output", refnet.LogSoftmax()),
        inputs=([[0, -88]],),
        right=[[0, -88]],
    ),
    *(
        KnownFault(library, "max", "float32", "nan", "output", MAX, ([[1, nan, 2]],), [nan])
        for library in ("cv2", "onnxruntime")
    ),
    KnownFault(
        *("torch", CE, "float16", "long-sum", "output", LOSS),
        inputs=([[0] * 65_520], np.array([0])),
        right=log(65_520),
    ),
    # Every row's loss is log(2), and so is their mean.
    KnownFault(
        *("torch", CE, "float16", "many-rows", "output", LOSS),
        inputs=([[0, 0]] * 66_000, np.zeros(66_000, int)),
        right=log(2),
    ),
    KnownFault(
        *("torch", "log_softmax", "float16", "long-sum", "output", refnet.LogSoftmax()),
        inputs=([[0] * 65_520],),
        right=[[-log(65_520)] * 65_520],
    ),
    # The standard deviation is √2 / 3, and dy less its parts along 1 and x is [0, -1, 1].
    KnownFault(
        *("torch", "layer_norm", "float16", "large-mean", "d input 0", NORM(3)),
        inputs=([[1024, 1025, 1025]],),
        right=[np.array([0, -1, 1]) * 3 / sqrt(2)],
        dy=[[1, 2, 4]],
    ),
    KnownFault(
        *("torch", "layer_norm", "float16", "long-sum", "d bias", NORM(2)),
        inputs=([[0, 1]] * 4096,),
        right=[4096, 4096],
    ),
    KnownFault(
        *("torch", "embedding", "float16", "long-sum", "d weight", refnet.Embedding(1, 1)),
        inputs=(np.zeros(4096, int),),
        right=[[4096]],
    ),
]


def run_oracle(fault, module):
    layer, options, forward = ADAPTERS[fault.library](module)[fault.what]
    framework = "torch" if fault.library == "torch" else "numpy"
    return check_implementation(layer, forward, None, fault.dtype, options, framework=framework)


def by_library(fault, module):
    """What the library gives for the fault's small input, with no part of refnet.testing."""
    forward = ADAPTERS[fault.library](module)[fault.what][2]
    inputs = [np.array(x, fault.dtype) if isinstance(x, list) else x for x in fault.inputs]
    arguments = [*inputs, *(p.astype(fault.dtype) for p in fault.layer.params.values())]
    if fault.library != "torch":
        return forward(*arguments)
    tensors = [module.tensor(x, requires_grad=is_float(x)) for x in arguments]
    y = forward(*tensors)
    y.backward(module.ones_like(y) if fault.dy is None else y.new_tensor(fault.dy))
    names = [*(f"d input {i}" for i in range(len(inputs))), *(f"d {n}" for n in fault.layer.params)]
    results = {"output": y.detach(), **{n: x.grad for n, x in zip(names, tensors, strict=True)}}
    return results[fault.tensor].numpy()


def is_wrong_by_hand(fault, module):
    got = by_library(fault, module)
    return not np.allclose(got, fault.right, rtol=0.01, atol=0.01, equal_nan=True)
