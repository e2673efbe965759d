"""A device for Numba that is the emulator, so that an unchanged program runs without a GPU.

Numba's dispatcher, device arrays, streams, ufuncs and so on all run as they are. Only what lies
beneath them is replaced:

memory.py              device memory, which is the host's
driver.py              the CUDA driver API as far as Numba uses it, and the device's attributes
kernels.py             loading and launching a kernel
allocation_counts.py   the statistics of allocations inside kernels
"""

from refnet.compiler import availability
from refnet.compiler.numba import driverless
from refnet.emulator.frontends.numba_device import allocation_counts, kernels
from refnet.emulator.frontends.numba_device.driver import Device, Driver
from refnet.emulator.runtime.launch import Options


def install(options: Options) -> None:
    """numba.cuda has been imported. A later call changes only the options."""
    if reason := availability.why_no_compiler():
        raise RuntimeError(f"the emulator runs compiled kernels, but {reason}")
    from numba.cuda import codegen, dispatcher
    from numba.cuda.cudadrv import driver
    from numba.cuda.memory_management import rtsys

    if driver.ExperimentalDevice is not Device:
        if driver.driver.devices:
            raise RuntimeError("Numba is already using a GPU. Call install() before it does")
        # Numba's Driver binds each call of the API by name, when it is first made.
        vars(driver.driver).clear()
        vars(driver.driver).update(
            devices={},
            is_initialized=False,
            initialization_error=None,
            pid=None,
            _cuda_python_wrap_fn=Driver().function_named,
        )
        driver.ExperimentalDevice = Device
        driver._to_core_stream = kernels.checked_stream
        driverless.compile_for_the_emulator()
        dispatcher.CUDADispatcher.add_overload = kernels.noting_the_function(
            dispatcher.CUDADispatcher.add_overload
        )
        codegen.CUDACodeLibrary.get_cufunc = lambda library: kernels.Function(library)
        codegen.CUDACodeLibrary.get_lto_ptx = kernels.linked_ptx
        type(rtsys).allocate = allocation_counts.allocate
        type(rtsys)._single_thread_launch = allocation_counts.launch
    dispatcher._Kernel.launch = kernels.launcher(options)
