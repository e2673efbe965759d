"""The counts of kernels' allocations, which numba-cuda's runtime, NRT, keeps in device memory.

Numba reads and resets them with the small kernels of its memsys.cu, which it loads as machine code.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from refnet.compiler.architectures import DEFAULT_SHARED_BYTES, architecture
from refnet.compiler.numba import linking
from refnet.compiler.patching import Function
from refnet.emulator.frontends.device import memory as device_memory
from refnet.emulator.ptx.parser import parse
from refnet.emulator.runtime.launch import CompiledKernel, Options, execute
from refnet.emulator.runtime.memory import Memory

SIZE = 64  # in bytes, which is room for a flag and four counts


def allocate(original: Function, runtime: Any, stream: Any = None) -> None:
    from numba import cuda

    runtime._memsys = cuda.to_device(np.zeros(SIZE, np.int8))


def launch(
    original: Function,
    runtime: Any,
    module: Any,
    stream: Any,
    name: str,
    pointers: Sequence[Any] = (),
) -> None:
    kernel, memory = _kernel(name), Memory()
    share_with(kernel, runtime, memory)
    addresses = [memory.add_argument("", device_memory.device_bytes(p.value)) for p in pointers]
    parameters = [address.to_bytes(8, "little") for address in addresses]
    execute(kernel, (1, 1), parameters, memory, Options(architecture(), checked=False))


def share_with(kernel: CompiledKernel, runtime: Any, memory: Memory) -> None:
    """Point a kernel to the counts, if it has any use for them."""
    if "TheMSys" in kernel.variables:
        address = memory.add_argument("NRT's counts", device_memory.as_numpy(runtime._memsys))
        kernel.variables["TheMSys"].view(np.uint64)[0] = address


@cache
def _kernel(name: str) -> CompiledKernel:
    ptx = _ptx()
    resources = partial(linking.ptx_resources, ptx, name)
    return CompiledKernel(parse(ptx, name), name, name, DEFAULT_SHARED_BYTES, resources)


@cache
def _ptx() -> str:
    from numba.cuda.memory_management import nrt

    source = Path(nrt.get_include(), "memsys.cu")
    return linking.compile_cuda(source.read_text(), source.name, architecture().cc, "PTX").decode()
