"""The same work in the other libraries that are installed."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from refnet.benchmark.timers import Call
from refnet.benchmark.workloads import Workload, first_of


class Contender(NamedTuple):
    forward: Call  # gives y
    backward: Call | None = None  # gives the gradients: the inputs', then the parameters'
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

    from refnet.benchmark import pytorch

    if place == "gpu" and not torch.cuda.is_available():
        return None
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # no TF32
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if place == "gpu" else "cpu"
    inputs = [torch.tensor(array, device=device) for array in work.inputs]
    params = {name: torch.tensor(p, device=device) for name, p in work.layer.params.items()}
    leaves = [tensor.requires_grad_() for tensor in (*inputs[: work.moving], *params.values())]

    def forward() -> Any:
        return first_of(getattr(pytorch, work.name)(work.layer, params, *inputs))

    y, dy = forward(), torch.tensor(first_of(work.dy), device=device)

    def backward() -> Any:
        first, *others = torch.autograd.grad(y, leaves, dy, retain_graph=True)
        return first.contiguous(), *others  # the gradient of a sum is otherwise only a view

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
    "rms_norm": "RMSNormalization",
    "relu": "Relu",
    "elu": "Elu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "silu": "Swish",
    "gelu": "Gelu",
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
    if work.name == "rms_norm":
        attributes = {"epsilon": vars(work.layer)["eps"]}
    if work.name == "reduction":
        arrays, attributes = [*arrays, np.array([1])], {"keepdims": 0}
    feeds = {f"input{position}": array for position, array in enumerate(arrays)}
    evaluator: Any = ReferenceEvaluator(make_node(operator, list(feeds), ["y"], **attributes))
    return Contender(lambda: evaluator.run(None, feeds)[0])
