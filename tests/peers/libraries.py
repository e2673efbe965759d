"""Other libraries' layers as candidates: {name: (layer, options, forward)}."""

from functools import partial

import numpy as np
from onnx import helper

ROWS = {"axis": -1}


def pytorch(torch):
    nn = torch.nn.functional

    def cross_entropy(logits, target, **options):
        return nn.cross_entropy(
            logits.movedim(-1, 1), target.movedim(-1, 1) if target.is_floating_point() else target,
            **options,
        )  # fmt: skip

    def lstm(x, h, c, *params):
        y, h, c = torch.lstm(x, (h[None], c[None]), params, True, 1, 0, True, False, True)
        return y, h[0], c[0]

    def dropout(x, seed):
        torch.manual_seed(seed)
        return nn.dropout(x, 0.3)

    def quantile_loss(predictions, target):
        q, shortfall = predictions.new_tensor([0.25, 0.5]), target[..., None] - predictions
        return torch.maximum(q * shortfall, (q - 1) * shortfall).sum(-1).mean()

    def glu(x, *params):
        return nn.linear(x, *params[:2]).sigmoid() * nn.linear(x, *params[2:])

    def grn(x, *params):
        update = nn.linear(nn.elu(nn.linear(x, *params[:2])), *params[2:4])
        return nn.layer_norm(glu(update, *params[4:]) + x, x.shape[-1:], eps=1e-10)

    loss = "softmax_cross_entropy"
    plain = {
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        loss: cross_entropy,
        "layer_norm": lambda x, weight, bias: nn.layer_norm(x, weight.shape, weight, bias),
        "rms_norm": lambda x, weight: nn.rms_norm(x, weight.shape, weight, 1e-6),
        "attention": nn.scaled_dot_product_attention,
        "lstm": lstm,
        "glu": glu,
        "grn": grn,
    }
    for name in ("linear", "embedding", "relu", "elu", "sigmoid", "tanh", "gelu", "silu"):
        plain[name] = getattr(nn, name)
    return {name: (name, {}, forward) for name, forward in plain.items()} | {
        "ignored labels": (loss, {"ignore_label": -1}, partial(cross_entropy, ignore_index=-1)),
        "smoothing": (loss, {"label_smoothing": 0.1}, partial(cross_entropy, label_smoothing=0.1)),
        "sum": ("reduction", {}, torch.sum),
        "mean": ("reduction", ROWS | {"op": "mean"}, lambda x: x.mean(-1)),
        "asum": ("reduction", {"op": "asum", "end_axis": 0}, lambda x: x.abs().sum(0)),
        "max": ("reduction", ROWS | {"op": "max"}, lambda x: x.max(-1).values),
        "min": ("reduction", {"op": "min"}, torch.amin),
        "tanh gelu": ("gelu", {"approximate": "tanh"}, partial(nn.gelu, approximate="tanh")),
        "causal": ("attention", {"causal": True}, partial(plain["attention"], is_causal=True)),
        "dropout": ("dropout", {"p": 0.3}, dropout),
        "quantile_loss": ("quantile_loss", {"quantiles": (0.25, 0.5)}, quantile_loss),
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
