"""`torch.autocast("cuda")`, which PyTorch would not apply to CPU tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from refnet.emulator.frontends.torch_device.storages import tensors_in

# The CPU's autocast treats these otherwise than a card's. They are from the lists in PyTorch's
# ATen/autocast_mode.h, with the functions that are written in terms of them, and cuDNN's RNNs.
_IN_FLOAT32 = frozenset(
    """
    __pow__ __rdiv__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist
    erfinv exp expm1 group_norm interpolate layer_norm linalg_matrix_norm linalg_norm
    linalg_vector_norm log log10 log1p log2 log_softmax logsumexp norm normalize pdist pow
    reciprocal renorm rms_norm rsqrt sinh softmax softmin softplus sum tan
    """.split()  # noqa: SIM905
)
_IN_16_BITS = frozenset(
    """
    addmv addr chain_matmul einsum gru gru_cell linalg_multi_dot lstm lstm_cell mv rnn_relu
    rnn_relu_cell rnn_tanh rnn_tanh_cell
    """.split()  # noqa: SIM905
)
_IN_THE_WIDEST = frozenset(
    """
    addcdiv addcmul atan2 bilinear cross dot grid_sample index_put scatter_add tensordot vdot
    """.split()  # noqa: SIM905
)


def call(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Call a function of tensors on the card, under the CPU's autocast if the card's is on."""
    name = getattr(function, "__name__", "")
    if not torch.is_autocast_enabled("cuda") or name in ("backward", "grad"):
        return function(*args, **options)
    dtype = narrow = torch.get_autocast_dtype("cuda")
    has_float32 = any(x.dtype == torch.float32 for x in tensors_in([*args, *options.values()]))
    if name in _IN_FLOAT32 or (name in _IN_THE_WIDEST and has_float32):
        dtype = torch.float32
    elif name not in _IN_16_BITS and name not in _IN_THE_WIDEST:
        with torch.autocast("cpu", narrow):
            return function(*args, **options)

    def cast(x: Any) -> Any:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    if options.get("out") is None:
        args, options = tree_map_only(torch.Tensor, cast, (args, options))
    return function(*args, **options)
