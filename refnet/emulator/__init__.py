"""Runs compiled CUDA kernels on the CPU, with checks and counters. It knows nothing of layers.

A kernel passes through these files, in this order:

    frontends/          a kernel in Numba, Triton, CUDA C++ or PTX, and its arguments as bytes
    syntax.py           PTX text as statements
    parser.py           those as one `Program`, with call_graph.py, variables.py and wmma.py
    instructions.py     each instruction as a function on NumPy arrays, from arithmetic/,
                        accesses.py, atomics.py, async_copies.py, collectives.py and calls.py
    basic_blocks.py     the control-flow graph
    launch.py           the grid, a few blocks at a time, with lanes.py and memory.py
    machine.py          the loop that executes what scheduler.py chooses
    sanitizer/          races and undefined values
    profiler.py         traffic and operations

installation.py, numba_device/ and startup/ put all this in a GPU's place for an unchanged program.
"""

from refnet._util.import_hooks import when_imported
from refnet._util.instrumentation import sanitize
from refnet.compiler.numba.patches import allow_signatures
from refnet.emulator.errors import KernelError
from refnet.emulator.frontends import emulate
from refnet.emulator.frontends.cuda_kernels import load_cuda
from refnet.emulator.frontends.installation import install
from refnet.emulator.frontends.ptx_kernels import load_ptx
from refnet.emulator.runtime.memory import device_array
from refnet.emulator.tools.profiler import profile

__all__ = [
    "KernelError",
    "device_array",
    "emulate",
    "install",
    "load_cuda",
    "load_ptx",
    "profile",
    "sanitize",
]

when_imported("numba.cuda", allow_signatures)
