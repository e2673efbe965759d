"""How the norms' backward kernels divide their rows into chunks.

A weight's gradient is a sum over all the rows, and is taken in two stages. Each group of threads
sums a chunk of rows in its registers while it computes their dx. A second launch then adds those
partial sums. Unlike atomics, this gives the same bits each time.
"""

from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.device.layout import BUSY_THREADS, RowPlan, plan_rows

BACKWARD_THREADS = 512  # This leaves each thread 128 registers, for up to five fragments.
MIN_CHUNK_SIZE = 8  # the fewest rows that are summed in registers for one partial sum


def plan_backward(groups: int, x: DeviceArray) -> RowPlan:
    """Plan for this many groups of threads, each as wide as a row of x."""
    return plan_rows((groups, x.shape[1]), x.dtype, registers=16, max_threads=BACKWARD_THREADS)


def rows_per_chunk(plan: RowPlan) -> int:
    """Longer chunks mean fewer partial sums, so they grow once there is work for the whole GPU."""
    return max(MIN_CHUNK_SIZE, plan.threads * plan.layout.tiles // BUSY_THREADS)
