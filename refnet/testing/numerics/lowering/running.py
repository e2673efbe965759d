"""Running PyTorch code in one float type, and without touching any tensor of the user's.

Each call into PyTorch becomes a call of an ATen operator, such as aten.add.Tensor, and a dispatch
mode sees those. In inference mode it sees even composite operators, such as aten.linear, whole.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from refnet.testing.numerics.lowering.selection import SELECTIONS
from refnet.testing.numerics.lowering.table import apply, each, name_of, tensors_in
from refnet.testing.numerics.tracing.formula import Refused

# Autograd's record of views and writes, which would tie a stand-in to the user's own tensor.
_VIEW_TRACKING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


class Running(TorchDispatchMode):
    """Every float tensor has the type `dtype`, whatever the code asks for."""

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.dtype = dtype
        self.storages: WeakSet[Any] = WeakSet()  # those that this run made
        # By its id, a tensor from outside and its copy. Holding the tensor keeps the id its own.
        self.stand_ins: dict[int, tuple[Any, Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds

    def tensor(self, array: Any) -> Any:
        return self._own(torch.from_numpy(np.array(array, order="C")))

    def array(self, tensor: Any) -> Any:
        return tensor.numpy(force=True)

    def arrays(self, x: Any) -> Any:
        return each(lambda tensor: self.array(self.stand_in(tensor)), x, torch.Tensor)

    def stand_in(self, tensor: Any) -> Any:
        """A tensor from outside, such as a buffer, is replaced by a copy."""
        if tensor.untyped_storage() in self.storages:
            return tensor
        if id(tensor) not in self.stand_ins:
            self.stand_ins[id(tensor)] = tensor, self._own(tensor.detach().to("cpu", copy=True))
        return self.stand_ins[id(tensor)][1]

    def _own(self, tensor: Any) -> Any:
        tensor = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        self.storages.add(tensor.untyped_storage())
        return tensor

    def call(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.dtype)  # which is also the type of `integers / 2`
            stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_VIEW_TRACKING))
            if "torch._dynamo" in sys.modules:  # so the code may use torch.compile
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with self:
                return function(*inputs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        _refuse_if_unrepeatable(op, args, options)
        asked = [x for x in (*args, *options.values()) if isinstance(x, torch.dtype)]
        args = each(self._argument, args)
        options = {name: each(self._argument, x) for name, x in options.items()}
        if name_of(op) in ("to", "_to_copy") and asked and asked[0].is_floating_point:
            y = self.cast(args[0], asked[0])
        elif name_of(op) == "rms_norm" and (len(args) < 4 or args[3] is None):
            # The default eps depends on the type. It is float32's for all types but float64.
            y = self.run(op, (*(*args, None)[:3], torch.finfo(torch.float32).eps), options)
        else:
            y = self.run(op, args, options)
        self.storages.update(tensor.untyped_storage() for tensor in tensors_in(y))
        return y

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return self.stand_in(x)
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return self.dtype
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def cast(self, x: Any, dtype: Any) -> Any:
        """Only a cast to fewer than 32 bits rounds, since a check states its own precision."""
        return (x.to(dtype) if dtype.itemsize < 4 else x).to(self.dtype, copy=True)

    def run(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        y = op(*args, **options)
        if name_of(op) in SELECTIONS:  # PyTorch breaks ties in no stated order
            for tensor, array in apply(op, args, options, y, self.array):
                tensor.copy_(torch.from_numpy(np.array(array)).reshape(tensor.shape))
        return y


def _refuse_if_unrepeatable(op: Any, args: Any, options: dict[str, Any]) -> None:
    if op is torch.ops.aten.view.dtype and args[0].is_floating_point():
        raise Refused(f"it calls {op}, which reads the bits of a float of one type")
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return
    given = {a.name: a.default_value for a in op._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | options
    switches = ["train", "training", "dropout", "dropout_p", *["p"] * ("dropout" in name_of(op))]
    if all(given.get(switch) != 0 for switch in switches):
        raise Refused(
            f"it calls aten.{name_of(op)}, which draws random numbers. Call eval() on a module "
            "with dropout, or make the random numbers an input"
        )
