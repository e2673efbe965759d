"""One launch of a compiled kernel, whatever language it was written in."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from refnet._util.instrumentation import MAX_INSTRUCTIONS, profiles, sample_size
from refnet.compiler.architectures import Architecture, Resources
from refnet.emulator.codegen.tables import ThreadedCode
from refnet.emulator.errors import KernelError, prefixed
from refnet.emulator.machine.accesses import MAX_WIDTH, locate
from refnet.emulator.machine.faults import REMEMBERED_FAULTS
from refnet.emulator.machine.heap import CACHE_LINE, free_all
from refnet.emulator.machine.state import Fault, Launch, Space
from refnet.emulator.native.loading import address_of
from refnet.emulator.native.types import WARP
from refnet.emulator.ptx.addresses import RESERVED_SHARED_ADDRESS
from refnet.emulator.ptx.program import Program
from refnet.emulator.runtime import limits
from refnet.emulator.runtime.grid import run_grid
from refnet.emulator.runtime.host import Host
from refnet.emulator.runtime.limits import Dim3
from refnet.emulator.runtime.memory import Memory
from refnet.emulator.runtime.messages import Messages
from refnet.emulator.runtime.register_limit import check_registers
from refnet.emulator.runtime.sampling import choose_blocks, polls_global_memory_in_a_loop
from refnet.emulator.runtime.supervision import Operation, supervisor
from refnet.emulator.tools.counters import Counters
from refnet.emulator.tools.sanitizer.setup import SanitizedCode
from refnet.emulator.tools.sanitizer.touched import ranges_in

# Blocks that wait for one another may be resident together, as far as these allow.
RESIDENT_THREADS = 2**14
RESIDENT_BYTES = 2**25  # of shared and local memory

# An endless loop on a large grid would take hours to bring any one warp to its limit. So all warps
# together may do only this many times that limit of work, unless one exits or gets further.
WORK_PER_INSTRUCTION = 3
_NO_LIMIT = 2**63 - 1


class Options(NamedTuple):
    arch: Architecture
    checked: bool  # whether the sanitizer is on
    max_instructions: int | None = None
    every_config: bool = False  # whether all the configs of an autotuned Triton kernel are run


@dataclass(eq=False)
class CompiledKernel:
    program: Program
    name: str  # in messages
    title: str  # in the profiler's table of kernels
    max_shared_bytes: int | None  # None for all that the architecture has
    # What it needs on a GPU of some compute capability. Only NVIDIA's compiler can tell.
    resources: Callable[[tuple[int, int]], Resources] | None
    compiler: str | None = None  # what made its PTX, if that is known
    variable_names: dict[str, str] = field(default_factory=dict)  # the source's, by PTX symbol
    replicates_loads: bool = False  # whether spare threads load elements too, as Triton's do
    module: str = ""  # the one that defines it, if it is a Python function

    def __post_init__(self) -> None:
        program = self.program
        self.code = ThreadedCode(program)
        self.needs_sm_80 = limits.needing_sm_80(program)
        self.static_shared_bytes = program.bytes_in("shared")
        # With a barrier across the grid, all blocks have to be resident at once.
        self.is_cooperative = any(
            i.name == "bar.grid" or ("%envreg2" in i.inputs and program.uses_result_of(i))
            for i in program.instructions
        )
        # A parameter that is only loaded from needs no address. A Numba array alone has seven.
        addressed = {name for p in self.code.plans if p.inputs for name in p.instruction.inputs}
        self.addressable = sorted(
            (Space[variable.space.upper()], symbol, variable)
            for symbol, variable in program.variables.items()
            if variable.space != "param" or symbol in addressed
        )
        # Global and constant variables keep their values from one launch to the next.
        self.variables: dict[str, np.ndarray] = {}
        for symbol, variable in program.variables.items():
            if variable.space in ("global", "const"):
                data = self.variables[symbol] = np.zeros(variable.size or 0, np.uint8)
                data[: len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)

    @cached_property
    def sanitized(self) -> SanitizedCode:
        return SanitizedCode(self.program, self.code, self.replicates_loads)

    @cached_property
    def can_be_sampled(self) -> bool:
        """Whether some of its blocks can run without the others."""
        polls = polls_global_memory_in_a_loop(self.program, self.code.blocks)
        return not self.is_cooperative and not polls

    def label(self, symbol: str) -> str:
        name = self.variable_names.get(symbol)
        return repr(name) if name else f"a {self.program.variables[symbol].space} array"


def execute(
    kernel: CompiledKernel,
    configuration: tuple[Any, ...],
    parameters: list[bytes],
    memory: Memory,
    options: Options,
) -> None:
    """`memory` holds the arrays that `parameters` point to."""
    grid, block, shared_bytes = limits.unpack(configuration)
    watcher, sample = supervisor.get(), sample_size() if profiles.get() else None
    options = options._replace(
        checked=options.checked and not watcher.first_thread_only,
        max_instructions=watcher.max_instructions or options.max_instructions,
    )
    operation = Operation(
        f"kernel {kernel.name}",
        arrays=[*memory.arrays(), *kernel.variables.items()],
        scalars=(grid, block, shared_bytes, parameters),
        threads=math.prod(grid) * math.prod(block),
        module=kernel.module,
        memory=memory,
    )
    with watcher.watching(operation), prefixed(operation.name):
        _check_launch(kernel, grid, block, shared_bytes, options)
        pairs = zip(kernel.program.parameters, parameters, strict=True)
        values = {p.name: value.ljust(p.size, b"\0")[: p.size] for p, value in pairs}

        launch = Launch.new(
            dynamic_shared_bytes=shared_bytes, marks_touched=memory.touched is not None
        )
        # Native code has only the addresses of these, so they are kept here until it has finished.
        owned = [
            _describe_code(launch, kernel, options),
            _describe_threads(launch, grid, block),
            _describe_memory(launch, kernel, values, memory),
        ]
        if watcher.first_thread_only:
            launch.blocks = launch.threads = 1  # gridDim and blockDim stay as they were launched.
        if sample and sample < launch.blocks and kernel.can_be_sampled:
            owned.append(chosen := choose_blocks(launch.blocks, sample))
            launch.blocks, launch.sample = sample, chosen.ctypes.data
        counters = Counters(launch, kernel, profiles.get()) if profiles.get() else None
        # The sanitizer would blame this kernel for what an earlier sampled launch left unwritten.
        if options.checked and not (counters and counters.may_read_garbage(memory.regions)):
            arguments = [region.record for region in memory.arguments]
            owned.append(kernel.sanitized.attach(launch, options.arch.cc, values, arguments))

        messages = Messages(kernel.code.plans, memory, grid, block)
        try:
            Host(launch, kernel.name, kernel.program, messages, counters).run(_callable(run_grid))
            if memory.touched is not None:
                memory.touched += [
                    (region.name, *used)
                    for region in memory.regions
                    for used in ranges_in(region.record)
                ]
        finally:
            if counters:
                counters.add_to_profiles(memory.regions, grid)
            _callable(free_all)(ctypes.byref(launch))


@cache
def _callable(function: Any) -> Any:
    """ctypes lets other Python threads run during the call."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(function))


def _check_launch(
    kernel: CompiledKernel, grid: Dim3, block: Dim3, dynamic_bytes: int, options: Options
) -> None:
    arch, threads = options.arch, math.prod(block)
    limits.check_block(kernel.program, block)
    limit = kernel.max_shared_bytes or arch.max_shared_bytes
    limits.check_shared_memory(kernel.static_shared_bytes, dynamic_bytes, limit, arch)
    if kernel.is_cooperative:
        blocks, shared_bytes = math.prod(grid), kernel.static_shared_bytes + dynamic_bytes
        limits.check_cooperative_grid(blocks * threads, blocks * shared_bytes)
    if kernel.needs_sm_80 and arch.cc < (8, 0):
        raise KernelError(f"{kernel.needs_sm_80!r} needs sm_80 or later, and the target is {arch}")
    if options.checked:
        check_registers(kernel.resources, threads, kernel.program.max_threads, arch)


def _describe_code(launch: Any, kernel: CompiledKernel, options: Options) -> object:
    code = kernel.code
    steps = code.steps(options.arch.cc)
    launch.steps, launch.constants = steps.ctypes.data, code.constants_end
    launch.basic_blocks, launch.basic_block_count = code.basic_blocks.ctypes.data, len(code.blocks)
    # The odd number of cache lines keeps the same register of different warps apart in the cache.
    launch.register_bytes, launch.polls = code.register_bytes + CACHE_LINE, code.polls
    launch.locate = address_of(locate)

    limit = int(min(options.max_instructions or _NO_LIMIT, _NO_LIMIT))
    launch.max_instructions = limit
    launch.max_work = min(WORK_PER_INSTRUCTION * max(limit, MAX_INSTRUCTIONS), _NO_LIMIT)
    buffers = (
        Fault.new(),
        (ctypes.c_uint64 * REMEMBERED_FAULTS)(),
        (ctypes.c_ubyte * MAX_WIDTH)(),
    )
    launch.fault, launch.reported, launch.scratch = map(ctypes.addressof, buffers)
    return steps, buffers  # If two threads make the steps at once, only one's are cached.


def _describe_threads(launch: Any, grid: Dim3, block: Dim3) -> object:
    launch.blocks, launch.threads = math.prod(grid), math.prod(block)
    launch.warps = math.ceil(launch.threads / WARP)
    buffers = (ctypes.c_uint32 * 3)(*grid), (ctypes.c_uint32 * 3)(*block), _thread_indices(block)
    launch.grid, launch.block, launch.thread_indices = map(ctypes.addressof, buffers)
    return buffers


@lru_cache(256)
def _thread_indices(block: Dim3) -> Any:
    x, y, z = block
    threads = np.arange(math.ceil(x * y * z / WARP) * WARP, dtype=np.uint32)
    indices = np.concatenate([threads % x, threads // x % y, threads // (x * y) % z])
    return np.ctypeslib.as_ctypes(indices)


def _describe_memory(
    launch: Any, kernel: CompiledKernel, values: dict[str, bytes], memory: Memory
) -> object:
    parameters, lanes = ctypes.create_string_buffer(b"".join(values.values())), WARP * launch.warps
    launch.parameters = ctypes.addressof(parameters)
    if "%reserved_smem_offset_1" in kernel.program.used_names:
        name = "reserved shared memory"
        reserved = memory.add_to_blocks(name, Space.SHARED, RESERVED_SHARED_ADDRESS, 1024, lanes)
        launch.reserved_shared_memory = ctypes.addressof(reserved)
        launch.shared_bytes = memory.block_bytes

    for space, symbol, variable in kernel.addressable:  # in which shared comes before local
        name, address = kernel.label(symbol), variable.address
        if space in (Space.SHARED, Space.LOCAL):
            size = launch.dynamic_shared_bytes if variable.size is None else variable.size
            memory.add_to_blocks(name, space, address, size, lanes)
            if space == Space.SHARED:
                launch.shared_bytes = memory.block_bytes
        elif space == Space.PARAM:
            memory.add_variable(name, space, address, np.frombuffer(values[symbol], np.uint8))
        else:
            memory.add_variable(name, space, address, kernel.variables[symbol])
    launch.memory_bytes = memory.block_bytes

    fitting = min(RESIDENT_THREADS // lanes, RESIDENT_BYTES // max(memory.block_bytes, 1))
    launch.max_resident_blocks = max(fitting, 1)
    if kernel.is_cooperative:
        launch.max_resident_blocks = launch.blocks
        launch.grid_workspace = memory.add_argument("the grid's barrier", np.zeros(2, np.uint32))
    return parameters
