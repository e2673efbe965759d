"""The same work in the other libraries that are installed."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from refnet.benchmark.timers import Call
from refnet.benchmark.workloads import Workload


class Contender(NamedTuple):
    forward: Call  # gives y
    backward: Call | None = None  # gives the gradients, the first input's first
    to_host: Callable[[Any], np.ndarray] = np.asarray


def peers(work: Workload, place: str) -> dict[str, Contender]:
    found = {}
    if find_spec("torch"):
        found["torch"] = _torch(work, place)
    if place == "cpu" and find_spec("scipy"):
        found["scipy"] = _scipy(work)
    if place == "cpu" and find_spec("onnx"):
        found["onnx.reference"] = _onnx(work)
    return {name: contender for name, contender in found.items() if contender}


def _torch(work: Workload, place: str) -> Contender | None:
    import torch
    from torch.nn import functional

    if place == "gpu" and not torch.cuda.is_available():
        return None
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # no TF32
    device = "cuda" if place == "gpu" else "cpu"
    layer: Any = work.layer
    x, *others = (torch.tensor(array, device=device) for array in work.inputs)
    params = {name: torch.tensor(p, device=device) for name, p in layer.params.items()}
    leaves = [tensor.requires_grad_() for tensor in (x, *params.values())]

    def linear(child: str, u: Any) -> Any:
        return functional.linear(u, params[f"{child}weight"], params[f"{child}bias"])

    def glu(child: str, u: Any) -> Any:
        return torch.sigmoid(linear(f"{child}gate.", u)) * linear(f"{child}value.", u)

    def grn() -> Any:
        hidden = linear("fc2.", functional.elu(linear("fc1.", x)))
        return functional.layer_norm(glu("glu.", hidden) + x, x.shape[-1:], eps=layer.eps)

    reductions: dict[str, Call] = {
        "sum": lambda: x.sum(1),
        "mean": lambda: x.mean(1),
        "asum": lambda: torch.linalg.vector_norm(x, 1, 1),
        "sumsq": lambda: x.square().sum(1),
        "min": lambda: x.amin(1),
        "max": lambda: x.amax(1),
    }
    functions: dict[str, Call] = {
        "softmax": lambda: x.softmax(-1),
        "log_softmax": lambda: x.log_softmax(-1),
        "softmax_cross_entropy": lambda: functional.cross_entropy(x, others[0]),
        "layer_norm": lambda: functional.layer_norm(
            x, x.shape[-1:], params["weight"], params["bias"]
        ),
        "reduction": lambda: reductions[layer.op](),
        "relu": x.relu,
        "elu": lambda: functional.elu(x),
        "sigmoid": x.sigmoid,
        "tanh": x.tanh,
        "dropout": lambda: functional.dropout(x, layer.p),
        "linear": lambda: linear("", x),
        "glu": lambda: glu("", x),
        "grn": grn,
    }
    forward = functions[work.name]
    y, dy = forward(), torch.tensor(work.dy, device=device)

    def backward() -> Any:
        dx, *grads = torch.autograd.grad(y, leaves, dy, retain_graph=True)
        return dx.contiguous(), *grads  # the gradient of a sum is otherwise only a view

    return Contender(forward, backward, lambda tensor: tensor.detach().cpu().numpy())


def _scipy(work: Workload) -> Contender | None:
    from scipy import special

    x = work.inputs[0]
    functions = {
        "softmax": lambda: special.softmax(x, -1),
        "log_softmax": lambda: special.log_softmax(x, -1),
        "sigmoid": lambda: special.expit(x),
    }
    return Contender(functions[work.name]) if work.name in functions else None


_ONNX_OPERATORS = {
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
    "softmax_cross_entropy": "SoftmaxCrossEntropyLoss",
    "layer_norm": "LayerNormalization",
    "relu": "Relu",
    "elu": "Elu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "linear": "Gemm",
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "asum": "ReduceL1",
    "sumsq": "ReduceSumSquare",
    "min": "ReduceMin",
    "max": "ReduceMax",
}


def _onnx(work: Workload) -> Contender | None:
    from onnx.helper import make_node
    from onnx.reference import ReferenceEvaluator

    operator = _ONNX_OPERATORS.get(getattr(work.layer, "op", work.name))
    if operator is None:
        return None
    arrays = [*work.inputs, *work.layer.params.values()]
    attributes: dict[str, Any] = {"transB": 1} if operator == "Gemm" else {}
    if work.name == "reduction":
        arrays, attributes = [*arrays, np.array([1])], {"keepdims": 0}
    feeds = {f"input{position}": array for position, array in enumerate(arrays)}
    evaluator: Any = ReferenceEvaluator(make_node(operator, list(feeds), ["y"], **attributes))
    return Contender(lambda: evaluator.run(None, feeds)[0])
