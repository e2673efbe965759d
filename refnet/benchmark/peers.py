"""The same work in the other libraries that are installed."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from refnet.benchmark.timers import Call, Timer
from refnet.benchmark.workloads import Workload, first_of
from refnet.testing.numerics.tensors import to_host, to_torch
from refnet.testing.spec import Fused, OnnxNode


class Implementation(NamedTuple):
    forward: Call  # gives y
    backward: Call | None = None  # gives the gradients: the inputs', then the parameters'
    to_host: Callable[[Any], np.ndarray] = np.asarray


def peers(work: Workload, timer: Timer, fused: Fused | None = None) -> dict[str, Implementation]:
    spec, found = work.spec, {}
    if spec.peers.torch and find_spec("torch"):
        found["torch"] = _torch(spec.peers.torch, work, timer, fused)
    # The others compute in the storage type, which in 16 bits would not be the same work.
    with_numpy = timer.place == "cpu" and first_of(work.dy).itemsize > 2
    if spec.peers.scipy and with_numpy:
        found["scipy"] = Implementation(partial(spec.peers.scipy, work.layer, *work.inputs))
    if spec.peers.to_onnx and with_numpy and find_spec("onnx"):
        found["onnx.reference"] = _onnx(spec.peers.to_onnx(work.layer), work)
    return {name: peer for name, peer in found.items() if peer}


def _torch(
    function: Callable[..., Any], work: Workload, timer: Timer, fused: Fused | None
) -> Implementation | None:
    import torch

    if timer.on_gpu and not torch.cuda.is_available():
        return None
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # no TF32
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if timer.on_gpu else "cpu"
    inputs = [to_torch(array, device) for array in work.inputs]
    params = {name: to_torch(p, device) for name, p in work.layer.params.items()}
    leaves = [x.requires_grad_() for x in (*inputs[: work.differentiable], *params.values())]

    def forward() -> Any:
        with fused.torch_context(torch) if fused else nullcontext():
            return first_of(function(torch, work.layer, params, *inputs))

    y, dy = forward(), to_torch(first_of(work.dy), device)

    def backward() -> Any:
        first, *others = torch.autograd.grad(y, leaves, dy, retain_graph=True)
        return first.contiguous(), *others  # the gradient of a sum is otherwise only a view

    return Implementation(forward, backward, to_host)


def _onnx(node: OnnxNode, work: Workload) -> Implementation:
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    arrays = [*work.inputs, *work.layer.params.values(), *node.extra_inputs]
    feeds = {f"input{position}": array for position, array in enumerate(arrays)}
    # A whole model and not a lone node, because older versions need the inputs' types for Gelu.
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    nodes = [helper.make_node(node.operator, list(feeds), ["y"], **node.attributes)]
    graph = helper.make_graph(nodes, "peer", inputs, [helper.make_empty_tensor_value_info("y")])
    evaluator = ReferenceEvaluator(helper.make_model(graph))
    return Implementation(lambda: evaluator.run(None, feeds)[0])
