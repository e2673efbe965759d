"""Following PyTorch code with Traced arrays.

PyTorch runs each operator in float64, which settles the shapes, the strides, the errors for bad
arguments and any branch on the data. The operator's rule then repeats it on Traced arrays. An
operator with no rule is decomposed into simpler ones, by PyTorch's own decompositions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.autograd.forward_ad import _is_fwd_grad_enabled, _set_fwd_grad_enabled
from torch.overrides import TorchFunctionMode

from refnet.testing.numerics.lowering import elementwise, networks, reductions, windows  # noqa: F401
from refnet.testing.numerics.lowering.indexing import REARRANGEMENTS, rearranged, sliced
from refnet.testing.numerics.lowering.memory import Memory, layout_of
from refnet.testing.numerics.lowering.running import Running
from refnet.testing.numerics.lowering.table import apply, each, name_of, rule_for, tensors_in
from refnet.testing.numerics.tracing.array import Traced
from refnet.testing.numerics.tracing.trace import Trace
from refnet.testing.numerics.tracking.duck_array import UnknownFunction, plain

aten = torch.ops.aten

# These take no more from a tensor than its shape and its type.
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided", "zero"}
_FACTORIES |= {"empty_like", "zeros_like", "ones_like", "full_like"}


class Following(Running):
    def __init__(self, trace: Trace) -> None:
        super().__init__(torch.float64)
        self.trace, self._was_stopped = trace, False
        self._memories: WeakKeyDictionary[Any, Memory] = WeakKeyDictionary()

    def tensor(self, array: Any) -> Any:
        tensor = super().tensor(plain(array))
        if isinstance(array, Traced):
            self._memories[tensor.untyped_storage()] = Memory(tensor, array)
        return tensor

    def array(self, tensor: Any) -> Traced:
        return self._memory(tensor).read(tensor)

    def _memory(self, tensor: Any) -> Memory:
        """A storage that no rule has filled holds a constant, such as an arange or a buffer."""
        if (storage := tensor.untyped_storage()) not in self._memories:
            whole = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
            constant = Traced(self.trace, whole.numpy(force=True).copy(), is_constant=True)
            self._memories[storage] = Memory(whole, constant)
        return self._memories[storage]

    def _is_data(self, tensor: Any) -> bool:
        is_followed = tensor.is_floating_point() and tensor.untyped_storage() in self._memories
        return is_followed and not self.array(tensor).is_constant

    def _store(self, tensor: Any, array: Any) -> None:
        """Make `array` the value of `tensor`, with the tensor's type and shape."""
        if not isinstance(array, Traced):
            array = Traced(self.trace, array, is_constant=True)
        values = tensor.numpy()
        if array.dtype != values.dtype:
            array = array.astype(values.dtype)
        if array.shape != values.shape:
            move: Any = np.reshape if array.size == values.size else np.broadcast_to
            array = move(array, values.shape)
        if not tensor.is_floating_point():  # so that PyTorch breaks a near tie as NumPy did
            values[...] = array.value
        storage = tensor.untyped_storage()
        if self.trace.is_recording and not torch.is_grad_enabled():
            if array.node and not _is_fwd_grad_enabled():  # no_grad leaves the forward mode on
                raise UnknownFunction("a torch.autograd.Function or torch.inference_mode")
            # Autograd does not see this step, so a tensor that is overwritten keeps its history.
            self._was_stopped = True
            node = self.array(tensor).node if storage in self._memories else None
            array = Traced(self.trace, array.numbers, array.is_constant, node)
        if storage in self._memories:
            self._memories[storage].write(tensor, array)
        elif tensor.nbytes == storage.nbytes():
            self._memories[storage] = Memory(tensor, array)
        else:
            self._memory(tensor).write(tensor, array)

    def call(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        # Autograd records nothing in inference mode. These two only show where the code stops it.
        with torch.enable_grad(), _set_fwd_grad_enabled(True), _NoEscape(self._is_data):
            y = super().call(function, inputs)
        if self._was_stopped and not any(self.array(tensor).node for tensor in tensors_in(y)):
            raise UnknownFunction("torch.no_grad, which covers the whole result")
        return y

    def cast(self, x: Any, dtype: Any) -> Any:
        y, name = x.to(self.dtype, copy=True), str(dtype).removeprefix("torch.")
        array = self.array(x)
        self._store(
            y, array.astype(getattr(ml_dtypes, name, name)) if dtype.itemsize < 4 else array
        )
        return y

    def run(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        name = name_of(op)
        if op is aten.detach.default:
            y, x = args[0].clone(), self.array(args[0])
            self._store(y, Traced(self.trace, x.numbers, x.is_constant))
            return y
        if op._schema.is_mutable and name != "copy_" and torch.Tag.inplace_view not in op.tags:
            return self._in_place(op, args, options)
        if not rule_for(op) and name not in REARRANGEMENTS and op._can_decompose():
            with self:
                return op.decompose(*args, **options)

        if name == "copy_":
            self._memory(args[0])  # which must hold the old values before PyTorch overwrites them
        if self.trace.budget is not None and not op.is_view:
            self.trace.afford(_elements_if_large(op, args, options))
        y = op(*args, **options)
        outputs = tensors_in(y)
        if any(tensor.is_complex() for tensor in outputs):
            raise UnknownFunction(f"complex numbers, as in aten.{name}")
        if rule_for(op):
            for tensor, array in apply(op, args, options, y, self.array):
                self._store(tensor, array)
        elif name in REARRANGEMENTS:
            self._store(y, rearranged(op, self.array(args[0]), args[1:], options))
        elif op is aten.slice.Tensor:
            self._memory(y).views[layout_of(y)] = sliced(self.array(args[0]), *args[1:])
        elif not self._needs_no_rule(op, [*args, *options.values()], y):
            return self._decomposed(op, args, options)
        return y

    def _needs_no_rule(self, op: Any, arguments: list[Any], y: Any) -> bool:
        """Whether the result is a view, or integers, or does not depend on the float inputs."""
        if op.is_view or torch.Tag.inplace_view in op.tags or name_of(op) in _FACTORIES:
            return True
        inputs = tensors_in(arguments)
        storages = {tensor.untyped_storage() for tensor in inputs}
        has_new_floats = isinstance(y, float) or any(
            tensor.is_floating_point() and tensor.untyped_storage() not in storages
            for tensor in tensors_in(y)
        )
        return not (has_new_floats and any(map(self._is_data, inputs)))

    def _in_place(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        """`x.add_(y)` is `x.copy_(x.add(y))`, and likewise for a result that goes to `out=`."""
        target = options.pop("out", args[0])
        functional = getattr(aten, name_of(op).removesuffix("_"), None)
        with self:
            if op._can_decompose() and target is args[0]:
                return op.decompose(*args, **options)
            if functional is not None and (target is not args[0] or name_of(op).endswith("_")):
                y = functional(*args, **options)
                if y.shape == target.shape:
                    return target.copy_(y)
        raise UnknownFunction(str(op))

    def _decomposed(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        if op is aten._local_scalar_dense.default:
            raise UnknownFunction("Tensor.item, for a float")
        unknown = UnknownFunction(f"{op.namespace}.{name_of(op).lstrip('_').removesuffix('_ex')}")
        if op not in decomposition_table:
            raise unknown
        try:
            with self:
                if name_of(op).startswith("grid_sampler"):
                    # Kernels add 1 to a coordinate before they scale it, and that sum is rounded.
                    args = (args[0], args[1] + 1 - 1, *args[2:])
                y = decomposition_table[op](*args, **options)
        except UnknownFunction:  # for a step that the user did not write
            raise unknown from None
        if y is NotImplemented:
            raise unknown
        return y


def _elements_if_large(op: Any, args: Any, options: dict[str, Any]) -> int:
    """The size of an operator's result, from a run on the meta device, which allocates nothing.

    That is slow, so it is 0 if the product of the sizes in the arguments is itself small.
    """
    sizes = [tensor.numel() for tensor in tensors_in(args)]
    each(sizes.append, args, int)
    if not tensors_in(args):  # A factory may use a size twice, as `eye` does.
        sizes *= 2
    if math.prod(max(n, 1) for n in sizes) < 10**7:
        return 0
    on_meta = each(lambda tensor: tensor.to("meta"), args, torch.Tensor)
    device = {"device": "meta"} if any(a.name == "device" for a in op._schema.arguments) else {}
    try:
        return sum(tensor.numel() for tensor in tensors_in(op(*on_meta, **options | device)))
    except RuntimeError:  # The size depends on the values, or the real run will say what is wrong.
        return 0


class _NoEscape(TorchFunctionMode):
    """Refuses the calls that take the numbers out of a tensor without calling an operator."""

    def __init__(self, is_data: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_data = is_data

    def __torch_function__(self, f: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        is_from_list = f in (torch.tensor, torch.as_tensor) and not any(map(torch.is_tensor, args))
        if is_from_list or f in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__):
            with torch._C._DisableTorchDispatch():
                if any(map(self._is_data, tensors_in(args))):
                    name = "a list of tensors in torch" if is_from_list else "Tensor"
                    raise UnknownFunction(f"{name}.{f.__name__}, for floats")
        return f(*args, **options or {})
