"""ONNX's own test cases for the operators that our layers cover, at ONNX's own tolerances."""

import warnings
from collections import Counter

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.helper import get_attribute_value

import refnet

OTHER_ATTENTION = "attention with a mask, a cache, a window or a cap"


class DoesNotMapError(Exception):
    pass


def softmax(cls):
    return lambda device, x, axis=-1: cls(axis).on(device)(x)


def reduction(op):
    def apply(device, x, axes=(), keepdims=1, noop_with_empty_axes=0):
        if x.dtype == bool:
            raise DoesNotMapError("boolean data")
        if noop_with_empty_axes:
            raise DoesNotMapError("a reduction over no axes")
        axes = sorted(int(axis) % x.ndim for axis in axes) or list(range(x.ndim))
        if op in ("min", "max") and any(x.shape[axis] == 0 for axis in axes):
            raise DoesNotMapError("an extreme of nothing")
        y = np.asarray(refnet.Reduction(op, axes[0], end_axis=axes[-1]).on(device)(x))
        return np.expand_dims(y, axes) if keepdims else y

    return apply


def cross_entropy(device, x, labels, weight=None, reduction=b"mean", ignore_index=None):
    normalization = "valid" if reduction == b"mean" else "none"
    layer = refnet.SoftmaxCrossEntropy(1, normalization, ignore_index, class_weight=weight)
    loss, cache = layer.on(device).forward(x, labels)
    return np.asarray(cache.losses, x.dtype) if reduction == b"none" else loss


def layer_norm(device, x, weight, bias, axis=-1, epsilon=1e-5):
    layer = refnet.LayerNorm(x.shape[axis:], epsilon)
    layer.load_params({"weight": weight, "bias": bias})
    return layer.on(device)(x)


def rms_norm(device, x, weight, axis=-1, epsilon=1e-5):
    layer = refnet.RMSNorm(x.shape[axis:], epsilon)
    layer.load_params({"weight": weight})
    return layer.on(device)(x)


def gather(device, data, indices, axis):
    if indices.min() < 0:
        raise DoesNotMapError("a negative index")
    table = np.moveaxis(data, axis, 0)
    layer = refnet.Embedding(len(table), table[0].size)
    layer.load_params({"weight": table.reshape(len(table), -1)})
    y = np.asarray(layer.on(device)(indices)).reshape(*indices.shape, *table.shape[1:])
    return np.moveaxis(y, range(indices.ndim), range(axis, axis + indices.ndim))


def lstm(device, x, w, r, bias=None, *peepholes, hidden_size, layout=0, direction=b"forward"):
    if peepholes or direction != b"forward":
        raise DoesNotMapError("peepholes or another direction")
    biases = np.zeros((2, 4 * hidden_size)) if bias is None else bias.reshape(2, -1)
    layer = refnet.LSTM(x.shape[-1], hidden_size)
    in_our_order = np.arange(4 * hidden_size).reshape(4, -1)[[0, 2, 3, 1]].ravel()  # from i o f g
    arrays = (array[in_our_order] for array in (w[0], r[0], *biases))
    layer.load_params(dict(zip(layer.params, arrays, strict=True)))
    y, h, _ = map(np.asarray, layer.on(device)(x if layout else x.swapaxes(0, 1)))
    return y[:, :, None] if layout else h[None]  # the first output that each case asks for


def attention(
    device, q, k, v, *others, is_causal=0, scale=None, q_num_heads=0, kv_num_heads=0, **options
):
    if q.dtype.name == "bfloat16":
        raise DoesNotMapError("bfloat16")
    if others or options.get("softcap") or options.get("left_window_size", -1) >= 0:
        raise DoesNotMapError(OTHER_ATTENTION)
    if q_num_heads:
        heads = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2) for x, n in heads)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))  # grouped queries
    y = np.asarray(refnet.Attention(bool(is_causal), scale).on(device)(q, k, v))
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if q_num_heads else y


def gemm(device, a, b, c=0.0, alpha=1.0, beta=1.0, transA=0, transB=0):
    a, weight = a.swapaxes(-1, -2) if transA else a, b if transB else b.T
    out_features, in_features = weight.shape
    if in_features == 0:
        raise DoesNotMapError("no input features")
    if np.size(c) not in (1, out_features):
        raise DoesNotMapError("a bias for each row")
    layer = refnet.Linear(in_features, out_features)
    layer.load_params({"weight": alpha * weight, "bias": beta * np.resize(c, out_features)})
    return layer.on(device)(a)


def dropout(device, x, ratio=0.5, train=False, seed=None):
    if train and ratio:
        raise DoesNotMapError("a mask from another generator")
    return refnet.Dropout(float(ratio)).on(device)(x, train=bool(train))


OPERATORS = {
    "Softmax": softmax(refnet.Softmax),
    "LogSoftmax": softmax(refnet.LogSoftmax),
    "SoftmaxCrossEntropyLoss": cross_entropy,
    "ReduceSum": reduction("sum"),
    "ReduceMean": reduction("mean"),
    "ReduceL1": reduction("asum"),
    "ReduceSumSquare": reduction("sumsq"),
    "ReduceMin": reduction("min"),
    "ReduceMax": reduction("max"),
    "LayerNormalization": layer_norm,
    "Gemm": gemm,
    "Relu": lambda device, x: refnet.ReLU().on(device)(x),
    "Elu": lambda device, x, alpha=1.0: refnet.ELU(alpha).on(device)(x),
    "Sigmoid": lambda device, x: refnet.Sigmoid().on(device)(x),
    "Tanh": lambda device, x: refnet.Tanh().on(device)(x),
    "Dropout": dropout,
    "RMSNormalization": rms_norm,
    "Gelu": lambda device, x, approximate=b"none": refnet.GELU(approximate.decode()).on(device)(x),
    "Swish": lambda device, x, alpha: refnet.SiLU().on(device)(x),
    "Gather": gather,
    "LSTM": lstm,
    "Attention": attention,
}


@pytest.fixture(scope="module")
def onnx_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ONNX's other cases overflow on purpose
        found = collect_testcases(None)
    single = [case for case in found if len(case.model.graph.node) == 1]
    return [case for case in single if case.model.graph.node[0].op_type in OPERATORS]


def test_node_cases(onnx_cases, device):
    passed, left_out = Counter(), Counter()
    for case in onnx_cases:
        (node,) = case.model.graph.node
        attributes = {item.name: get_attribute_value(item) for item in node.attribute}
        inputs, (expected, *_) = case.data_sets[0]
        try:
            got = np.asarray(OPERATORS[node.op_type](device, *inputs, **attributes))
        except DoesNotMapError as reason:
            left_out[str(reason)] += 1
            continue
        np.testing.assert_allclose(
            got, expected, case.rtol, case.atol, err_msg=case.name, strict=True
        )
        passed[node.op_type] += 1

    print(f"{passed.total()} of {len(onnx_cases)} cases map: {passed}; left out: {left_out}")
    assert passed.keys() == OPERATORS.keys()
    # Most of Attention's cases are of options that refnet does not have.
    assert passed["Attention"] >= 20
    assert left_out.total() - left_out[OTHER_ATTENTION] < 0.1 * len(onnx_cases)
