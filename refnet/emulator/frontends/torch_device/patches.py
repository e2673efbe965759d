"""All that is replaced in PyTorch. The same serves a CPU build, and a CUDA build with no GPU."""

import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import _pop_mode_temporarily
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from refnet._util.import_hooks import when_imported
from refnet.compiler.patching import Function, Patch, apply
from refnet.emulator.frontends.device import operations
from refnet.emulator.frontends.device.streams import Event, everything
from refnet.emulator.frontends.torch_device import card, functions, storages, streams
from refnet.emulator.frontends.torch_device.current import Side, placing, recording_streams, state
from refnet.emulator.frontends.torch_device.operators import Operators
from refnet.emulator.frontends.torch_device.strictness import card_is_named


def _nothing(*args: Any, **options: Any) -> None:
    pass


def _zero(*args: Any) -> int:
    return 0


_CLASSES = {
    "Stream": streams.Stream,
    "ExternalStream": streams.ExternalStream,
    "Event": streams.Event,
}
# By module, what reaches CUDA's runtime in a CUDA build. A CPU build lacks many of these names.
# The rest of `torch.cuda` and `torch.accelerator` is written in terms of them.
ATTRIBUTES: dict[str, dict[str, Any]] = {
    "torch": {
        "Generator": card.for_any_device(torch.Generator, card.Generator, "cpu"),
        "Stream": card.for_any_device(torch.Stream, streams.Stream, "cuda"),
        "Event": card.for_any_device(torch.Event, streams.Event, "cuda"),
    },
    "torch:Tensor": {"record_stream": _nothing},  # A freed tensor's past is forgotten anyway.
    "torch:UntypedStorage": {"resize_": storages.resize},
    "torch.cuda": {
        **_CLASSES,
        "_initialized": True,
        "is_available": lambda: card.device_count() > 0,
        "device_count": card.device_count,
        "_exchange_device": card.exchange_device,
        "_maybe_exchange_device": card.exchange_device,
        "_get_device_properties": card.device_properties,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "mem_get_info": card.free_and_total_memory,
        "memory_summary": card.memory_summary,
        "default_generators": (torch.default_generator,),
    },
    "torch.cuda.streams": _CLASSES,
    "torch.cuda.random": {"device_count": lambda: 1},
    "torch.cuda.memory": {"mem_get_info": card.free_and_total_memory},
    "torch.cuda.graphs": {"_cuda_isCurrentStreamCapturing": lambda: False},
    "torch.cuda.graphs:CUDAGraph": {"__new__": card.refuse_graphs},
    "torch.cuda.profiler": {"start": _nothing, "stop": _nothing},
    "torch.cuda.nvtx": {
        "_nvtx": SimpleNamespace(
            rangePushA=_zero, rangePop=_zero, rangeStartA=_zero, rangeEnd=_zero, markA=_nothing
        )
    },
    "torch._C": {
        "_scatter": lambda tensor, *args: [tensor.cuda()],  # for `DataParallel`
        "_set_sdp_use_math": _nothing,  # That backend of attention stands in for all of a card's.
        "_cuda_set_sync_debug_mode": _nothing,
        "_cuda_get_sync_debug_mode": _zero,
        "_cuda_getDevice": _zero,
        "_cuda_setDevice": streams.index_of,
        "_cuda_synchronize": streams.synchronize,
        "_cuda_getCurrentRawStream": lambda device: state.stream.handle,
        "_cuda_sleep": _nothing,
        "_cuda_emptyCache": _nothing,
        "_cuda_ipc_collect": _nothing,
        "_cuda_setMemoryFraction": _nothing,
        "_cuda_memoryStats": card.memory_stats,
        "_cuda_resetPeakMemoryStats": card.reset_peak_memory_stats,
        "_cuda_resetAccumulatedMemoryStats": _nothing,
        "_accelerator_getAccelerator": lambda: torch.device("cuda"),
        "_accelerator_getDeviceIndex": _zero,
        "_accelerator_setDeviceIndex": card.exchange_device,
        "_accelerator_exchangeDevice": card.exchange_device,
        "_accelerator_maybeExchangeDevice": card.exchange_device,
        "_accelerator_getStream": streams.current_stream,
        "_accelerator_setStream": streams.set_stream,
        "_accelerator_synchronizeDevice": streams.synchronize,
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_emptyCache": _nothing,
        "_accelerator_getDeviceStats": card.memory_stats,
        "_accelerator_resetPeakStats": card.reset_peak_memory_stats,
        "_accelerator_getMemoryInfo": card.free_and_total_memory,
    },
}


def _in_new_thread(original: Function, thread: object) -> None:
    with functions.Functions(), Operators():
        original(thread)


def _backward(original: Function, outputs: Any, *args: Any, **options: Any) -> Any:
    """On a card, each operator's backward runs in the stream of its forward, and so after it.

    Here they all run in the current stream, which first waits for those that have run a forward.
    """
    is_on_card = any(map(storages.is_on_card, storages.tensors_in(outputs)))
    with operations.on_device():
        for stream in recording_streams & everything().keys() if is_on_card else ():
            operations.wait(state.stream, Event(clock=stream.clock))
    with functions.turned_on(), placing(None, Side.CARD if is_on_card else Side.HOST):
        return original(outputs, *args, **options)


def _with_default_device(
    original: Function, mode: Any, func: Function, *args: Any, **options: Any
) -> Any:
    with functions.turned_on() if func in _device_constructors() else nullcontext():
        return original(mode, func, *args, **options)


def _seeing_the_card(function: Function, *args: Any, **options: Any) -> Any:
    with functions.turned_on():
        return function(*args, **options)


def _run_script(original: Function, script: Any, /, *args: Any, **options: Any) -> Any:
    """A function runs as Python. A module cannot, so all that it makes goes on the card."""
    if not any(map(storages.is_on_card, storages.tensors_in([*args, *options.values()]))):
        return original(script, *args, **options)
    if source := getattr(script, "_torchdynamo_inline", None):
        return source(*args, **options)
    with placing(None, Side.CARD):
        return original(script, *args, **options)


def _push_hooks(original: Function, pack: Function, unpack: Function) -> None:
    original(partial(_seeing_the_card, pack), unpack)


def _without_devices(original: Function, *args: Any) -> None:
    with nullcontext() if card_is_named.is_set() else torch._C.DisableTorchFunction():
        original(*args)


def _profile_the_cpu(original: Function, *args: Any, **options: Any) -> None:
    original(*args, **options | {"use_device": None, "use_cuda": False, "use_cpu": True})


def _clone_storage(original: Function, storage: Any) -> Any:
    clone = original(storage)
    if storages.is_on_card(storage):
        storages.put_on_card(clone)
    return clone


class When(Enum):
    INSTALLED = auto()  # once `refnet run` or `install()` has put the emulator in a GPU's place


PATCHES = (
    Patch(
        "threading:Thread._bootstrap_inner",
        _in_new_thread,
        When.INSTALLED,
        "PyTorch's modes are for one thread, and a new thread starts with none.",
    ),
    Patch(
        "torch.autograd:_engine_run_backward",
        _backward,
        When.INSTALLED,
        "Hooks and a custom `backward` are the program's code, which has to see the card.",
    ),
    Patch(
        "torch._C._autograd:_push_saved_tensors_default_hooks",
        _push_hooks,
        When.INSTALLED,
        "So are the hooks on saved tensors, with which `checkpoint` compares their devices.",
    ),
    Patch(
        "torch.utils._device:DeviceContext.__torch_function__",
        _with_default_device,
        When.INSTALLED,
        "`set_default_device` adds its device to a call after our mode has seen the call.",
    ),
    *(
        Patch(
            f"torch._C:{script}.__call__",
            _run_script,
            When.INSTALLED,
            "TorchScript asks for a tensor's device in C++, where the answer is the CPU.",
        )
        for script in ("ScriptFunction", "ScriptMethod")
    ),
    Patch(
        "torch._tensor_str:_str",
        _seeing_the_card,
        When.INSTALLED,
        "A printed tensor names its device.",
    ),
    Patch(
        "torch.testing._comparison:TensorLikePair._compare_attributes",
        _without_devices,
        When.INSTALLED,
        "`assert_close` is to mix CPU tensors with the card's for as long as operators do.",
    ),
    Patch(
        "torch.autograd.profiler:profile.__init__",
        _profile_the_cpu,
        When.INSTALLED,
        "PyTorch's profiler would record CUDA's events from C++.",
    ),
    Patch(
        "torch.storage:_StorageBase.clone",
        _clone_storage,
        When.INSTALLED,
        "`copy.deepcopy` makes a storage without an operator.",
    ),
    Patch(
        "torch.nn.modules.rnn:RNNBase.flatten_parameters",
        _nothing,
        When.INSTALLED,
        "It would give the weights to cuDNN.",
    ),
)


def _location_to_save(storage: Any) -> str | None:
    if not storages.is_on_card(storage):
        return None
    operations.synchronize(state.stream)
    return str(functions.CARD)


def _loaded_to(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    streams.index_of(location)
    storages.put_on_card(storage)
    return storage


@contextmanager
def _beneath_the_programs_modes() -> Iterator[None]:
    """Each of those pops the top of its stack as it ends. The default device's has to be lowest."""
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        for mode in reversed(torch.overrides._get_current_function_mode_stack()):
            if mode is not default_device:
                stack.enter_context(_pop_mode_temporarily())
        yield


def install() -> None:
    apply(PATCHES, When.INSTALLED)
    for owner, attributes in ATTRIBUTES.items():
        for name, value in attributes.items():
            setattr(pkgutil.resolve_name(owner), name, value)
    torch.serialization.register_package(0, _location_to_save, _loaded_to)
    # PyTorch's compiler would trace the modes, and generate code for a card that it cannot reach.
    when_imported("torch._dynamo", lambda: torch.compiler.set_stance("force_eager"))
    with _beneath_the_programs_modes():
        functions.Functions().__enter__()
        Operators().__enter__()
