"""The layers as PyTorch computes them: what the benchmark times, and what the tests compare with.

The function with a layer's registry name takes the layer, for its options, then its parameters as a
dict of tensors, then its inputs.
"""

from typing import Any

import torch
from torch.nn import functional

from refnet.layers.elu import ELU

Tensor = Any
Params = dict[str, Tensor]


def softmax(layer: Any, params: Params, x: Tensor) -> Tensor:
    return functional.softmax(x, layer.axis)


def log_softmax(layer: Any, params: Params, x: Tensor) -> Tensor:
    return functional.log_softmax(x, layer.axis)


def softmax_cross_entropy(layer: Any, params: Params, logits: Tensor, target: Tensor) -> Tensor:
    loss = functional.cross_entropy(
        logits,
        target,
        None if layer.class_weight is None else logits.new_tensor(layer.class_weight),
        ignore_index=-100 if layer.ignore_label is None else layer.ignore_label,
        reduction="sum" if layer.normalization == "none" else "mean",
        label_smoothing=layer.label_smoothing,
    )
    return _times(layer.loss_weight, loss)


def quantile_loss(layer: Any, params: Params, predictions: Tensor, target: Tensor) -> Tensor:
    q, shortfall = predictions.new_tensor(layer.quantiles), target[..., None] - predictions
    return torch.maximum(q * shortfall, (q - 1) * shortfall).sum(-1).mean()


def reduction(layer: Any, params: Params, x: Tensor) -> Tensor:
    axes = tuple(range(layer.axis, layer.end_axis % x.ndim + 1))
    if layer.op == "asum":
        return _times(layer.coeff, torch.linalg.vector_norm(x, 1, axes))
    reduce = {"mean": torch.mean, "min": torch.amin, "max": torch.amax}.get(layer.op, torch.sum)
    return _times(layer.coeff, reduce(x.square() if layer.op == "sumsq" else x, axes))


def linear(layer: Any, params: Params, x: Tensor) -> Tensor:
    return _linear(params, "", x.flatten(layer.axis))


def embedding(layer: Any, params: Params, indices: Tensor) -> Tensor:
    return functional.embedding(indices, params["weight"])


def layer_norm(layer: Any, params: Params, x: Tensor) -> Tensor:
    return functional.layer_norm(x, layer.normalized_shape, *params.values(), eps=layer.eps)


def rms_norm(layer: Any, params: Params, x: Tensor) -> Tensor:
    return functional.rms_norm(x, layer.normalized_shape, params["weight"], layer.eps)


def relu(layer: Any, params: Params, x: Tensor) -> Tensor:
    return functional.relu(x)


def elu(layer: Any, params: Params, x: Tensor) -> Tensor:
    return functional.elu(x, layer.alpha)


def sigmoid(layer: Any, params: Params, x: Tensor) -> Tensor:
    return torch.sigmoid(x)


def tanh(layer: Any, params: Params, x: Tensor) -> Tensor:
    return torch.tanh(x)


def silu(layer: Any, params: Params, x: Tensor) -> Tensor:
    return functional.silu(x)


def gelu(layer: Any, params: Params, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate=layer.approximate)


def dropout(layer: Any, params: Params, x: Tensor) -> Tensor:
    """In training, and so with another mask than refnet's."""
    return functional.dropout(x, layer.p)


def lstm(layer: Any, params: Params, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
    module = torch.nn.LSTM(layer.input_size, layer.hidden_size, batch_first=True, device="meta")
    weights = {f"{name}_l0": param for name, param in params.items()}
    stacked = tuple(part[None] for part in state) or None  # PyTorch's have an axis of layers
    y, (h, c) = torch.func.functional_call(module, weights, (x, stacked), strict=True)
    return y, h[0], c[0]


def attention(layer: Any, params: Params, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if layer.causal and layer.query_offset:
        seen = q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(layer.query_offset)
        return functional.scaled_dot_product_attention(q, k, v, seen, scale=layer.scale)
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=layer.causal, scale=layer.scale
    )


def glu(layer: Any, params: Params, x: Tensor, child: str = "") -> Tensor:
    return torch.sigmoid(_linear(params, f"{child}gate.", x)) * _linear(params, f"{child}value.", x)


def grn(layer: Any, params: Params, x: Tensor, context: Tensor = None) -> Tensor:
    hidden = _linear(params, "fc1.", x)
    if context is not None:
        hidden = hidden + _linear(params, "context.", context)[:, None]
    hidden = (functional.elu if isinstance(layer.activation, ELU) else functional.relu)(hidden)
    update = glu(layer.glu, params, _linear(params, "fc2.", hidden), "glu.")
    total = update + (_linear(params, "skip.", x) if layer.skip else x)
    affine = params.get("norm.weight"), params.get("norm.bias")
    return functional.layer_norm(total, total.shape[-1:], *affine, layer.eps)


def _linear(params: Params, child: str, x: Tensor) -> Tensor:
    return functional.linear(x, params[f"{child}weight"], params.get(f"{child}bias"))


def _times(factor: float, y: Tensor) -> Tensor:
    return y if factor == 1 else factor * y  # so that PyTorch is timed with no needless launch
