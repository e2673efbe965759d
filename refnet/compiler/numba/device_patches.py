"""What refnet replaces in Numba to put the emulator in a GPU's place."""

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from refnet.compiler.availability import has_numba_cuda, has_nvvm, require_nvidia_compiler
from refnet.compiler.numba.patches import always_compile_for_the_emulator
from refnet.compiler.patching import Function, Patch, apply

CUDA_VERSION = (12, 8)  # the one that goes with the version of PTX that LLVM writes, 8.7


class When(Enum):
    INSTALLED = auto()  # once `refnet run` or `install()` has put the emulator in a GPU's place


class Device(NamedTuple):
    """The replacements that the emulator supplies, since this package may not import it."""

    driver_function: Function
    describe: Function
    check_stream: Function
    add_overload: Function
    load: Function
    linked_ptx: Function
    launch: Function
    allocate_nrt_counts: Function
    launch_nrt_kernel: Function


_device: Device | None = None


def _from_device(name: str) -> Function:
    return lambda *args, **options: getattr(_device, name)(*args, **options)


def _only_hide_frames(original: Function, /, *args: Any, **options: Any) -> Any:
    """Every replacement is wrapped in `hide_own_frames`, and that is all that this one is for."""
    return original(*args, **options)


def _refuse_code_for_a_gpu(original: Function, *args: Any, **options: Any) -> None:
    require_nvidia_compiler("compiling for a GPU")


def _refuse_device_array(original: Function, *args: Any) -> Any:
    *_, array = args
    if not isinstance(array, np.ndarray):
        require_nvidia_compiler("a device array that a kernel uses without being given it")
    return original(*args)


_IN_BOTH = (
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher.add_overload",
        _from_device("add_overload"),
        When.INSTALLED,
        "Messages name a kernel and its arguments, and Numba's own cache does not keep the names.",
    ),
    Patch(
        "numba.cuda.codegen:CUDACodeLibrary.get_cufunc",
        _from_device("load"),
        When.INSTALLED,
        "Numba loads a kernel onto the GPU to learn its registers and its largest block.",
    ),
    Patch(
        "numba.cuda.dispatcher:_Kernel.launch",
        _from_device("launch"),
        When.INSTALLED,
        "The emulator runs the kernel's PTX in the GPU's place.",
    ),
    Patch(
        "numba.cuda.dispatcher:_LaunchConfiguration.__call__",
        _only_hide_frames,
        When.INSTALLED,
        "The traceback of a kernel that does not compile should end at the program's launch.",
    ),
    Patch(
        "numba.cuda.dispatcher:ForAll.__call__",
        _only_hide_frames,
        When.INSTALLED,
        "So should that of a launch with `forall`.",
    ),
)

_IN_NUMBA_CUDA = (
    Patch(
        "numba.cuda.cudadrv.driver:Driver._cuda_python_wrap_fn",
        _from_device("driver_function"),
        When.INSTALLED,
        "Numba looks up each function of the CUDA driver here, by name.",
    ),
    Patch(
        "numba.cuda.cudadrv.driver:ExperimentalDevice",
        _from_device("describe"),
        When.INSTALLED,
        "This is cuda.core's Device, which calls the CUDA driver without going through Numba.",
    ),
    Patch(
        "numba.cuda.cudadrv.driver:_to_core_stream",
        _from_device("check_stream"),
        When.INSTALLED,
        "It makes one of cuda.core's streams, which needs the CUDA driver too.",
    ),
    Patch(
        "numba.cuda.codegen:CUDACodeLibrary.get_lto_ptx",
        _from_device("linked_ptx"),
        When.INSTALLED,
        "Numba's own linking, for `inspect_lto_ptx`, fails on a kernel that has line numbers.",
    ),
    Patch(
        "numba.cuda.memory_management.nrt:_Runtime.allocate",
        _from_device("allocate_nrt_counts"),
        When.INSTALLED,
        "Numba's runtime, NRT, loads machine code to learn how much memory its counts need.",
    ),
    Patch(
        "numba.cuda.memory_management.nrt:_Runtime._single_thread_launch",
        _from_device("launch_nrt_kernel"),
        When.INSTALLED,
        "NRT reads and resets those counts with that machine code, which the emulator cannot run.",
    ),
)

_IN_BUILT_IN_TARGET = (
    Patch(
        "numba.cuda.cudadrv.driver:Driver._ctypes_wrap_fn",
        _from_device("driver_function"),
        When.INSTALLED,
        "Numba looks up each function of the CUDA driver here, by name.",
    ),
    Patch(
        "numba.cuda.cudadrv.driver:Driver._initialize_extras",
        lambda original, driver: None,
        When.INSTALLED,
        "It hands the address of one of those functions to C, to share memory between processes.",
    ),
    Patch(
        "numba.cuda.cudadrv.runtime:Runtime.get_version",
        lambda original, runtime: CUDA_VERSION,
        When.INSTALLED,
        "It loads CUDA's runtime library. A kernel with `cache=True` is stored under this version.",
    ),
    Patch(
        "numba.cuda.target:CUDATargetContext.make_constant_array",
        _refuse_device_array,
        When.INSTALLED,
        "Its error for a device array that is a global does not say that numba-cuda takes one.",
    ),
)

_WITHOUT_NVVM = (
    Patch(
        "numba.cuda.cudadrv.nvvm:is_available",
        lambda original: True,
        When.INSTALLED,
        "`cuda.is_available()` asks for NVIDIA's compiler, whose work LLVM does.",
    ),
    Patch(
        "numba.cuda.codegen:CUDACodeLibrary.get_asm_str",
        _from_device("linked_ptx"),
        When.INSTALLED,
        "`inspect_asm` shows the PTX that the emulator runs.",
    ),
    Patch(
        "numba.cuda.compiler:compile_cuda",
        _refuse_code_for_a_gpu,
        When.INSTALLED,
        "`cuda.compile_ptx` makes code for a GPU, and LLVM's is for the emulator alone.",
    ),
    Patch(
        "numba.cuda.codegen:CUDACodeLibrary.get_cubin",
        _refuse_code_for_a_gpu,
        When.INSTALLED,
        "`inspect_sass` asks for machine code.",
    ),
)


def table() -> tuple[Patch, ...]:
    """The rows for what is installed."""
    of_target = _IN_NUMBA_CUDA if has_numba_cuda() else _IN_BUILT_IN_TARGET
    return (*_IN_BOTH, *of_target, *(() if has_nvvm() else _WITHOUT_NVVM))


def use_device(device: Device) -> None:
    """From now on this is Numba's only device, in every thread. A later call exchanges it."""
    global _device
    from numba.cuda.cudadrv.driver import driver

    if _device is None:
        if driver.devices:
            raise RuntimeError("Numba is already using a GPU. Call install() before it does")
        always_compile_for_the_emulator()
        apply(table(), When.INSTALLED)
        # Numba's one Driver object remembers the real driver's functions, or that it found none.
        vars(driver).clear()
        vars(driver).update(devices={}, is_initialized=False, initialization_error=None, pid=None)
    _device = device
