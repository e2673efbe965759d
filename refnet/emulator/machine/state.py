"""The structs that hold a launch while it runs.

A kernel is *threaded code* (Bell, 1973). Each form of instruction, such as `add.f32`, is compiled
once to a routine for a warp's 32 lanes, and a kernel is a table of steps that name routines.

A mask is a u32 with a bit for each lane of a warp. A block has at most 32 warps, so a set of its
threads is a vector of masks, with one for each warp.
"""

from enum import IntEnum
from typing import Any

from refnet.emulator.native.types import (
    Array,
    Bytes,
    Code,
    Lanes,
    Pointer,
    Struct,
    i32,
    i64,
    u32,
    u64,
)

POISON = 0xFF  # A float with all bits set is NaN, so unwritten memory shows even without checks.

Routine: Any = Code((Bytes, Bytes, u32))  # takes a Warp, a Step and a mask
Tool: Any = Code((i32, Bytes, Bytes, u32))  # takes an Event, and then the same
Locator: Any = Code((Bytes,))  # takes an Access
Host: Any = Code((i32,))  # takes a Request


class Event(IntEnum):
    """What the sanitizer and the profiler are told of."""

    BLOCK_STARTS = 0
    BASIC_BLOCK = 1  # The block's running lanes enter one.
    STEP = 2  # The sanitizer watches this step, and has to run it itself.
    BEFORE_UPDATE = 3  # An atomic is about to change memory.
    ACCESS = 4  # The launch's `access` has just been made.
    BARRIER = 5  # All of a block's threads that are alive have met.
    GRID_BARRIER = 6
    BLOCK_ENDS = 7  # Only the profiler is told of this.


class Request(IntEnum):
    """What native code asks Python for."""

    SIGNALS = 0  # to let it handle Ctrl-C
    FAULT = 1
    SYSTEM_CALL = 2
    DEVICE_ARRAYS = 3  # to make them addressable, since a pointer is in none of the arguments
    TRACE = 4


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    CONST = 3
    PARAM = 4


class Verb(IntEnum):
    READS = 0
    WRITES = 1
    UPDATES = 2


class Step(Struct):
    routine: Routine
    # First come the places of the registers that it writes, then of those that it reads, and then
    # any plain numbers. A place is an offset into a warp's registers, or if negative, the
    # constants.
    operands: Array[i64]
    guard: i32  # the place of a predicate
    negation: u32  # all ones if the guard has a `!`
    number: i32
    outputs: i32
    inputs: i32
    ends_turn: bool  # whether the block's other warps catch up before this warp goes on
    is_watched: bool


class BasicBlockRecord(Struct):
    """What the scheduler needs of a `BasicBlock`."""

    first_step: i32
    end_step: i32
    instructions: i32
    target: i32
    waits_for: i32
    members: i32  # If it waits for lanes of the warp, this is the place of their mask.
    kind: i32  # Threads can meet at two instructions only if those are of one kind.
    is_aligned: bool  # whether they must all be at this very instruction
    polls: bool  # whether it uses the result of an atomic or of a volatile load
    closes_polling_loop: bool


class Touched(Struct):
    """The bytes of an array that a launch has used in one way, such as by reading them."""

    marks: Bytes  # a 1 for each of those
    start: i64  # They all lie between these two offsets.
    end: i64


class Region(Struct):
    """An array or a variable."""

    start: i64  # its address, as the kernel knows it
    size: i64  # in bytes
    host_address: i64  # The kernel may use this too, if the host has stored its own pointer.
    margin: i64  # how far from the array such a pointer can stray, and still be known as its own
    data: Bytes  # Shared and local memory have none here, since each block has its own.
    written: Bytes  # a 1 for each byte that has been written, or null if all have
    place: i64  # of shared and local memory, in the block's `memory`
    stride: i64  # from one thread's copy of local memory to the next
    number: i32
    space: i32
    itemsize: i32  # of an array's elements, or 0 if that is not known
    is_writable: bool
    is_variable: bool  # whether the kernel names it, although it is listed with the arguments
    shadow: Bytes  # the sanitizer's
    shadow_start: i64  # where the region lies in that, which overlapping arrays share
    touched: Array[Touched]  # the sanitizer's too: one for each verb
    traffic: Bytes  # the profiler's
    footprints: Bytes  # likewise


class Access(Struct):
    """What one instruction of one warp does to memory: `count` items for each lane."""

    addresses: Lanes[i64]
    starts: Lanes[i64]  # where those lie in `data` and in `written`
    warp: "Warp"
    step: Step
    verb: i32
    itemsize: i32
    count: i32
    alignment: i32
    spaces: u32  # a bit for each state space that it may reach
    remaining: u32  # the lanes whose array has yet to be found

    # Lanes may touch different arrays. These fields are those of one array at a time.
    region: Region  # null if these lanes are at fault, and so touch only scratch memory
    lanes: u32
    data: Bytes
    written: Bytes
    is_contiguous: bool  # whether all 32 lanes take part, and each follows the one before it
    is_uniform: bool  # whether all that take part have lane 0's address
    changed: u32  # the lanes that stored other bits than were there
    lost: u32  # the lanes whose store another lane of the warp overwrote


class Fault(Struct):
    """The numbers from which Python makes a message. Each kind uses only some of them."""

    kind: i32
    step: i32
    verb: i32
    region: i32  # or -1
    thread: i64  # Threads are numbered through the whole launch, with blocks padded to whole warps.
    offset: i64
    itemsize: i32
    other_step: i32
    other_thread: i64
    detail: i64
    used_at: i32  # the step that used an undefined value, or -1
    time: i64


class Warp(Struct):
    executed: Lanes[i64]  # each thread's instructions, which only the profiler counts
    registers: Bytes
    constants: Bytes
    launch: "Launch"
    block: "Block"
    number: i64  # within its block
    first_thread: i64
    is_watched: bool  # whether the sanitizer wants to see all of its steps
    barrier: "NamedBarrier"  # the one at which it last arrived
    phase: i64  # of that barrier, at that time
    voters: u32  # in that phase, once it is complete
    votes: u32
    sanitizer: Bytes


class NamedBarrier(Struct):
    phase: i64  # how many times it has completed
    arrived: u32  # a bit for each warp
    expected: u32  # threads
    voters: u32
    votes: u32


class Group(Struct):
    """Threads of a block that are at the same basic block, in the same state."""

    lanes: Lanes[u32]
    pc: i32  # the number of that basic block
    state: i32


class Block(Struct):
    alive: Lanes[u32]
    running: Lanes[u32]
    converged: Lanes[u32]  # the running lanes, and those that they meet at another instruction
    taken: Lanes[u32]  # the lanes that take the branch at the end of the basic block
    instructions: Lanes[i64]  # that each warp has executed
    furthest: Lanes[i32]  # the highest pc of each warp so far
    launch: "Launch"
    warps: Array[Warp]
    memory: Bytes  # shared memory, and then local memory
    written: Bytes  # byte for byte with that, if the sanitizer is on
    number: i64
    weight: i64  # how many blocks it stands for, which is 1 unless the launch is sampled
    place_in_sample: i64  # 0 unless it is
    first_thread: i64
    pc: i32  # of the running lanes
    groups: Array[Group]
    group_count: i64
    last_lap: Array[u32]  # for each basic block, how many lanes last took its branch
    barriers: Array[NamedBarrier]
    may_pass_grid_barrier: bool
    is_in_step: bool  # whether its warps keep in step with one another
    next: "Block"
    sanitizer: Bytes


class SampledBlock(Struct):
    number: i64
    weight: i64


class Launch(Struct):
    # The kernel
    steps: Array[Step]
    basic_blocks: Array[BasicBlockRecord]
    basic_block_count: i64
    constants: Bytes  # the end of them
    register_bytes: i64  # for one warp
    polls: bool  # whether any of its basic blocks does

    # What it is launched with
    parameters: Bytes
    grid: Array[u32]  # three sizes
    block: Array[u32]
    thread_indices: Array[u32]  # every thread's x, then every y, and then every z
    blocks: i64  # that are to run
    sample: Array[SampledBlock]  # which those are, or null if they are all
    threads: i64  # in a block
    warps: i64  # in a block
    max_resident_blocks: i64
    max_instructions: i64
    max_work: i64
    shared_bytes: i64  # of a block's `memory`
    memory_bytes: i64
    dynamic_shared_bytes: i64
    reserved_shared_memory: Region
    grid_workspace: i64  # the address at which cooperative groups keep the grid's barrier
    windows: Pointer[Region]  # the region in each window of addresses
    window_count: i64
    marks_touched: bool  # whether the sanitizer fills in each region's `touched`

    # Whom native code calls
    locate: Locator
    host: Host
    sanitizer: Tool
    profiler: Tool
    sanitizer_state: Bytes
    profiler_state: Bytes

    # What changes as it runs
    access: Access
    fault: Fault
    reported: Array[u64]  # hashes of the faults that Python has been told of
    scratch: Bytes
    allocations: Bytes
    is_stopped: bool
    knows_device_arrays: bool
    changes: i64  # how many stores have changed memory; counted only if it polls
    changes_at_signals: i64
    clock_reads: i64
    work: i64  # about how many instructions all warps together have executed
    work_at_progress: i64
    work_at_signals: i64
