"""The calls that register kernels and launch them. Those with underscores are nvcc's own."""

import ctypes
import io
import math
import sys
from contextlib import redirect_stdout
from ctypes import c_int, c_uint64

import numpy as np

from refnet.compiler.architectures import DEFAULT_SHARED_BYTES
from refnet.compiler.cuda_cpp.mangling import variable_name
from refnet.emulator.errors import KernelError
from refnet.emulator.frontends.cuda_runtime import modules
from refnet.emulator.frontends.cuda_runtime.arguments import Int, stream_of
from refnet.emulator.frontends.cuda_runtime.errors import Refusal
from refnet.emulator.frontends.cuda_runtime.modules import Kernel, ObjectFile, kernel_of
from refnet.emulator.frontends.cuda_runtime.reachable import Reachable
from refnet.emulator.frontends.cuda_runtime.state import process, thread
from refnet.emulator.frontends.device import memory, operations, pages, properties
from refnet.emulator.frontends.device.memory import Allocation, Kind
from refnet.emulator.frontends.device.places import Place, here
from refnet.emulator.frontends.device.streams import Stream
from refnet.emulator.ptx.program import Program
from refnet.emulator.ptx.variables import Linker
from refnet.emulator.runtime import limits
from refnet.emulator.runtime.launch import execute
from refnet.emulator.runtime.limits import Dim3
from refnet.emulator.runtime.register_limit import check_registers, most_threads
from refnet.emulator.tools.bound.occupancy import known_resources
from refnet.emulator.tools.findings import report

MAX_DYNAMIC_SHARED_MEMORY_SIZE = 8  # in the enum cudaFuncAttribute

# Registering


def __cudaRegisterFatBinary(wrapper: int) -> int:
    modules.files[wrapper] = ObjectFile(modules.ptx_in(wrapper))
    return wrapper


def __cudaRegisterFunction(file: int, function: int, symbol: str) -> None:
    modules.kernels[function] = Kernel(modules.files[file], symbol)


def __cudaRegisterVar(file: int, placeholder: int, _: int, symbol: str, __: int, size: int) -> None:
    allocation = memory.adopt(np.zeros(size, np.uint8), Kind.DEVICE, isolated=True)
    modules.variables[placeholder] = _add_variable(file, symbol, allocation)


def __cudaRegisterManagedVar(
    file: int, pointer: c_uint64, _: int, symbol: str, __: int, size: int
) -> None:
    allocation = memory.allocate(size, Kind.MANAGED, isolated=True)
    pointer.value = allocation.address
    modules.variables[allocation.address] = _add_variable(file, symbol, allocation)


def _add_variable(file: int, symbol: str, allocation: Allocation) -> Allocation:
    allocation.name = repr(variable_name(symbol))
    modules.files[file].variables[symbol] = allocation
    return allocation


def __cudaRegisterFatBinaryEnd(handle: int) -> None:
    """Give the variables their initial values."""
    if (file := modules.files[handle]).variables:
        scratch = Program("")
        Linker(scratch, [file.module]).add_first(file.addresses)
        for symbol in file.variables.keys() & scratch.variables.keys():
            initial = np.frombuffer(scratch.variables[symbol].initial, np.uint8)
            file.variables[symbol].data[: len(initial)] = initial


# Launching. `kernel<<<...>>>(x)` pushes its configuration, and calls a stub that pops it again.


def __cudaGetKernel(handle: c_uint64, function: int) -> None:
    handle.value = function


def __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_bytes: int, stream: int) -> None:
    thread().configurations.append((grid, block, shared_bytes, stream, here()))


def __cudaPopCallConfiguration(grid: int, block: int, shared: c_uint64, stream: c_uint64) -> None:
    *dimensions, shared.value, stream.value, _ = thread().configurations[-1]
    for address, sizes in zip((grid, block), dimensions, strict=True):
        (ctypes.c_uint32 * 3).from_address(address)[:] = sizes


def __cudaLaunchKernel(
    function: int, grid: Dim3, block: Dim3, arguments: int, shared_bytes: int, stream: int
) -> None:
    *_, place = thread().configurations.pop()  # The stub's own line is the kernel's definition.
    _launch(kernel_of(function), grid, block, arguments, shared_bytes, stream_of(stream), place)


def cudaLaunchKernel(
    function: int, grid: Dim3, block: Dim3, arguments: int, shared_bytes: int, stream: Stream
) -> None:
    _launch(kernel_of(function), grid, block, arguments, shared_bytes, stream, here())


cudaGetKernel, cudaLaunchCooperativeKernel = __cudaGetKernel, cudaLaunchKernel


def _launch(
    kernel: Kernel,
    grid: Dim3,
    block: Dim3,
    arguments: int,
    shared_bytes: int,
    stream: Stream,
    place: Place,
) -> None:
    """`arguments` is an array of pointers, one to each argument's value."""
    _check_configuration(kernel, grid, block, shared_bytes, place)
    addresses = (c_uint64 * len(kernel.parameters)).from_address(arguments)
    values = [
        ctypes.string_at(a, p.size) for a, p in zip(addresses, kernel.parameters, strict=True)
    ]
    reachable, printed = Reachable(kernel.parameters, values), io.StringIO()
    try:
        with (
            operations.launching(kernel.compiled.name, stream, reachable, place),
            redirect_stdout(printed if process.is_program else sys.stdout),
        ):
            configuration = grid, block, 0, shared_bytes
            execute(kernel.compiled, configuration, values, reachable, process.options)
            if kernel.has_system_scope:
                reachable.leave_open_to_the_host()
    finally:
        if text := printed.getvalue():
            process.printed.append((stream, stream.clock.get(stream, 0), text))


def show_what_kernels_printed(everything: bool = False) -> None:
    """As on a GPU, it appears once the host has waited, and in order with C's own output."""
    for entry in list(process.printed):
        stream, time, text = entry
        if everything or time <= stream.finished:
            process.printed.remove(entry)
            pages.libc().printf(b"%s", text.encode())


def _check_configuration(
    kernel: Kernel, grid: Dim3, block: Dim3, shared_bytes: int, place: Place
) -> None:
    """A GPU refuses such a launch in silence, and a program learns of it only if it asks."""
    compiled, arch = kernel.compiled, process.options.arch
    try:
        status = "InvalidConfiguration"
        limits.unpack((grid, block))
        limits.check_block(compiled.program, block)
        status = "InvalidValue"
        if shared_bytes > (limit := _dynamic_shared_limit(kernel)):
            raise KernelError(
                f"{shared_bytes} bytes of dynamic shared memory are over its limit of {limit}. "
                "cudaFuncSetAttribute with cudaFuncAttributeMaxDynamicSharedMemorySize raises that"
            )
        status = "LaunchOutOfResources"
        check_registers(compiled.resources, math.prod(block), compiled.program.max_threads, arch)
    except KernelError as reason:
        error = KernelError(f"{place}: the launch of kernel {compiled.name} is refused: {reason}")
        if process.is_program:
            thread().unchecked_launch = error
            print(f"refnet: {error}", file=sys.stderr)
        else:  # PyTorch would raise the error at its own next launch.
            report(error, (kernel.symbol, place.line))
        raise Refusal(status) from None


def _dynamic_shared_limit(kernel: Kernel) -> int:
    if kernel.max_dynamic_shared_bytes is None:
        return DEFAULT_SHARED_BYTES - kernel.compiled.static_shared_bytes
    return kernel.max_dynamic_shared_bytes


# A kernel's attributes


def cudaFuncSetAttribute(function: int, attribute: Int, value: Int) -> None:
    """The other attributes are hints about speed."""
    kernel = kernel_of(function)
    if attribute == MAX_DYNAMIC_SHARED_MEMORY_SIZE:
        room = process.options.arch.max_shared_bytes - kernel.compiled.static_shared_bytes
        if not 0 <= value <= room:
            raise Refusal("InvalidValue")
        kernel.max_dynamic_shared_bytes = value


def refnetKernelAttributes(
    function: int,
    shared_bytes: c_uint64,
    local_bytes: c_uint64,
    max_threads: c_int,
    registers: c_int,
    max_dynamic_shared_bytes: c_int,
) -> None:
    kernel = kernel_of(function)
    compiled = kernel.compiled
    shared_bytes.value = compiled.static_shared_bytes
    max_threads.value = compiled.program.max_threads or limits.MAX_THREADS
    max_dynamic_shared_bytes.value = _dynamic_shared_limit(kernel)
    if needs := known_resources(compiled.resources, process.options.arch.cc):
        registers.value, local_bytes.value = needs.registers, needs.stack_bytes
        max_threads.value = min(max_threads.value, most_threads(needs.registers))


def cudaOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: c_int, function: int, threads: Int, dynamic_shared_bytes: int
) -> None:
    if threads < 1:
        raise Refusal("InvalidValue")
    shared_bytes = kernel_of(function).compiled.static_shared_bytes + dynamic_shared_bytes
    blocks.value = properties.resident_blocks(threads, shared_bytes)


cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = (
    cudaOccupancyMaxActiveBlocksPerMultiprocessor
)
