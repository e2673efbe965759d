"""Other libraries' layers as candidates: {name: (layer, options, forward)}."""

from functools import partial

import numpy as np
from onnx import helper

import refnet
from refnet.testing.operators import all_specs
from refnet.testing.options import with_placeholders

ROWS = {"axis": -1}


def pytorch(torch):
    """Each spec's PyTorch call with the default options, and some with others."""

    def from_spec(name, **options):
        layer = refnet.create(name, **with_placeholders(name, options))

        def forward(*arguments, seed=None):
            if seed is not None:
                torch.manual_seed(seed)
            count = len(arguments) - len(layer.params)
            params = dict(zip(layer.params, arguments[count:], strict=True))
            return all_specs()[name].peers.torch(torch, layer, params, *arguments[:count])

        return name, options, forward

    return {name: from_spec(name) for name, spec in all_specs().items() if spec.peers.torch} | {
        "ignored labels": from_spec("softmax_cross_entropy", ignore_label=-1),
        "smoothing": from_spec("softmax_cross_entropy", label_smoothing=0.1),
        "mean": from_spec("reduction", op="mean", axis=-1),
        "asum": ("reduction", {"op": "asum", "end_axis": 0}, lambda x: x.abs().sum(0)),
        "max": ("reduction", ROWS | {"op": "max"}, lambda x: x.max(-1).values),
        "min": from_spec("reduction", op="min"),
        "tanh gelu": from_spec("gelu", approximate="tanh"),
        "causal": from_spec("attention", causal=True),
        "dropout": from_spec("dropout", p=0.3),
        "quantile_loss": from_spec("quantile_loss", quantiles=(0.25, 0.5)),
    }


def onnx_runtime(onnxruntime):
    def load(model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]

    return _operators(load)


def opencv(cv2):
    def load(model):
        net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))

        def run(x):
            net.setInput(cv2.Mat(x, wrap_channels=False), "x")
            return net.forward()

        return run

    return _operators(load)


def _operators(load):
    def operator(name, **attributes):
        def forward(x, *params):
            constants = [helper.make_tensor(f"p{i}", 1, p.shape, p) for i, p in enumerate(params)]
            node = helper.make_node(name, ["x", *(c.name for c in constants)], ["y"], **attributes)
            shape = x.shape[:-1] if name.startswith("Reduce") else x.shape
            ends = (
                [helper.make_tensor_value_info(n, 1, s)] for n, s in (("x", x.shape), ("y", shape))
            )
            graph = helper.make_graph([node], name, *ends, constants)
            model = helper.make_model(
                graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
            )
            return load(model.SerializeToString())(np.ascontiguousarray(x)).reshape(shape)

        return forward

    reduce = partial(operator, axes=[-1], keepdims=0)
    return {
        "softmax": ("softmax", {}, operator("Softmax")),
        "log_softmax": ("log_softmax", {}, operator("LogSoftmax")),
        "layer_norm": ("layer_norm", {}, operator("LayerNormalization")),
        "max": ("reduction", ROWS | {"op": "max"}, reduce("ReduceMax")),
        "mean": ("reduction", ROWS | {"op": "mean"}, reduce("ReduceMean")),
        **{
            name.lower(): (name.lower(), {}, operator(name))
            for name in ("Relu", "Elu", "Sigmoid", "Tanh")
        },
    }
