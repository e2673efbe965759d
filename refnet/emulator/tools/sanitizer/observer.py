"""The one function through which the sanitizer hears of all that a launch does."""

from refnet.emulator.codegen.barriers import NAMED_BARRIERS
from refnet.emulator.machine.faults import Kind, fault_of, report
from refnet.emulator.machine.heap import allocate
from refnet.emulator.machine.registers import guarded, read
from refnet.emulator.machine.state import Access, Event, Space, Step, Verb, Warp
from refnet.emulator.machine.threads import first_thread_in
from refnet.emulator.native.functions import native, out_of_line
from refnet.emulator.native.operations import (
    each_lane,
    fill,
    first_lane,
    has,
    lane_numbers,
    lanes_in,
    mask_of,
)
from refnet.emulator.native.types import WARP, i32, size_of, u32
from refnet.emulator.native.values import where
from refnet.emulator.tools.sanitizer import copies, handoffs, locks, touched, undefined
from refnet.emulator.tools.sanitizer.clocks import clear
from refnet.emulator.tools.sanitizer.ordering import pass_syncwarp
from refnet.emulator.tools.sanitizer.races import check_access
from refnet.emulator.tools.sanitizer.shadow import PAGE
from refnet.emulator.tools.sanitizer.state import (
    Action,
    BlockChecks,
    Shadow,
    WarpChecks,
    block_checks,
    checks_of,
    role_of,
    warp_checks,
)


@native
def observe(event: i32, warp: Warp, step: Step, lanes: u32) -> None:
    """For an event of a whole block, `warp` is its first."""
    if warp.launch.is_stopped:
        return
    if event == Event.ACCESS:
        _after_access(warp.launch.access)
    elif event == Event.STEP:
        _run_step(warp, step, lanes)
    elif event == Event.BEFORE_UPDATE:
        if not role_of(warp, step).ignores_old_value:
            _check_load(warp.launch.access)
    elif event == Event.BARRIER:
        _pass_barrier(warp, step)
    elif event == Event.GRID_BARRIER:
        checks_of(warp).grid_barrier = checks_of(warp).time + 1
    else:
        _start_block(warp)


@out_of_line
def _check_load(access: Access) -> None:
    undefined.check_load(access)


@native
def _after_access(access: Access) -> None:
    warp = access.warp
    if access.verb == Verb.READS:
        if access.written:
            _check_load(access)
    elif access.region.space != Space.LOCAL and role_of(warp, access.step).counts_as_store:
        own = warp_checks(warp)
        own.last_store = where(lanes_in(access.lanes), warp.block.pc, own.last_store)
    check_access(access)
    if warp.launch.marks_touched and access.region.place < 0:
        touched.mark(access)
    if access.verb == Verb.WRITES and warp.is_watched:
        undefined.check_store(access)


@out_of_line
def _run_step(warp: Warp, step: Step, lanes: u32) -> None:
    undefined.use(warp, step, step.guard, lanes)
    role, mask = role_of(warp, step), guarded(warp, step, lanes)
    if not mask:
        return
    if role.has_mask:
        members = read(warp, step.operands[step.outputs + step.inputs - 1], u32)
        outside = mask & ~mask_of(has(members, lane_numbers()))
        if outside:
            fault_of(Kind.OUTSIDE_MASK, warp, step, first_lane(outside))
            report(warp.launch)
        # A shuffle orders nothing itself. But NVIDIA's own code has one lane acquire, and tell the
        # others by a shuffle that they may go on. So it shares clocks as a syncwarp does.
        if block_checks(warp).has_news:
            handoffs.pool_in_warp(warp, members, mask)

    if role.action == Action.FENCES:
        handoffs.pass_fence(warp, mask, role.is_for_block)
    elif role.action == Action.SYNCS_WARP:
        pass_syncwarp(warp, step, mask)
    elif role.action == Action.ARRIVES:
        handoffs.arrive_at_named_barrier(warp, step, mask)
    elif role.action == Action.WAITS:
        handoffs.leave_named_barrier(warp, mask)
    elif role.action == Action.COMMITS_COPIES:
        copies.commit(warp, mask)
    elif role.action == Action.WAITS_FOR_GROUPS:
        copies.wait(warp, mask, step.operands[0])
    elif role.action == Action.WAITS_FOR_COPIES:
        copies.wait(warp, mask, -1)
    undefined.follow(warp, step, mask)


@out_of_line
def _pass_barrier(first_warp: Warp, step: Step) -> None:
    block = block_checks(first_warp)
    _check_none_skipped(first_warp, step)
    block.barrier = checks_of(first_warp).time + 1
    block.logged = block.read_slices = block.written_slices = 0
    for w in range(first_warp.launch.warps):
        block.written_slices |= copies.slices_in_flight(first_warp[w])
    if block.has_news:
        handoffs.pool_in_block(first_warp)


@native
def _check_none_skipped(first_warp: Warp, step: Step) -> None:
    """A thread may exit early. It may not skip a barrier and store afterwards."""
    checks, block = checks_of(first_warp), first_warp.block
    barrier = role_of(first_warp, step).barrier
    for w in range(first_warp.launch.warps):
        last_store = warp_checks(first_warp[w]).last_store
        for lane in each_lane(mask_of(last_store >= 0) & ~block.alive[w]):
            behind_store = checks.beyond + last_store[lane] * checks.beyond_bytes
            if has(behind_store[barrier // 8], barrier % 8):
                fault = fault_of(Kind.NEVER_REACHED, first_warp, step, first_thread_in(block.alive))
                fault.other_thread = block.first_thread + WARP * w + lane
                return report(first_warp.launch)


@out_of_line
def _start_block(first_warp: Warp) -> None:
    launch, checks = first_warp.launch, checks_of(first_warp)
    if not first_warp.block.sanitizer:
        _allocate_for_block(first_warp)
    if launch.is_stopped:
        return
    # The shadow of shared memory is not cleared. All that is in it is from before this time.
    block = block_checks(first_warp)
    block.started = block.barrier = checks.time + 1
    block.logged = block.read_slices = block.written_slices = 0
    for w in range(launch.warps):
        own = warp_checks(first_warp[w])
        own.last_store = -1
        own.has_fenced = own.first_copy = own.end_copy = 0
        locks.forget(first_warp[w])
        undefined.forget(first_warp[w])
    if checks.has_handoffs:
        block.has_news, block.fenced_together = False, 0
        fill(block.phases, 0, 8 * NAMED_BARRIERS)
        for i in range(handoffs.clock_count(launch.warps)):
            if block.clocks[i]:
                clear(launch, block.clocks + i)


@native
def _allocate_for_block(first_warp: Warp) -> None:
    launch = first_warp.launch
    block: BlockChecks = allocate(launch, size_of(BlockChecks))
    shadow: Shadow = allocate(launch, size_of(Shadow))
    if launch.is_stopped:
        return
    first_warp.block.sanitizer, block.shadow = block, shadow
    shadow.pages = allocate(launch, 8 * (launch.shared_bytes // PAGE + 1))
    for w in range(launch.warps):
        first_warp[w].sanitizer = allocate(launch, size_of(WarpChecks))
    if checks_of(first_warp).has_handoffs:
        block.clocks = allocate(launch, 8 * handoffs.clock_count(launch.warps))
        block.phases = allocate(launch, 8 * NAMED_BARRIERS)
