"""`torch.autocast("cuda")`, which PyTorch would not apply to CPU tensors."""

from collections.abc import Callable
from typing import Any

import torch

# On a card these compute in float32, and under the CPU's autocast they do not. They are from
# the lists in PyTorch's ATen/autocast_mode.h, with the functions that are written in terms of them.
_IN_FLOAT32 = frozenset(
    """
    __pow__ __rdiv__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist
    erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize
    pdist pow reciprocal renorm rms_norm rsqrt sinh softmax softmin softplus sum tan
    """.split()  # noqa: SIM905
)


def call(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Call a function of tensors on the card, under the CPU's autocast if the card's is on."""
    name = getattr(function, "__name__", "")
    if not torch.is_autocast_enabled("cuda") or name in ("backward", "grad"):
        return function(*args, **options)
    if name in _IN_FLOAT32 and "out" not in options:
        args, options = map(_widened, args), {key: _widened(x) for key, x in options.items()}
    with torch.autocast("cpu", torch.get_autocast_dtype("cuda")):
        return function(*args, **options)


def _widened(x: Any) -> Any:
    is_narrow = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    return x.float() if is_narrow else x
