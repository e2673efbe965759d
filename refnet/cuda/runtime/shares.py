"""Element-wise work: each thread takes a few neighbouring elements, its share, in one access."""

from typing import Any

from numpy import float64, uint64

from refnet._dtypes import compute_type
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.runtime.dialect import (
    Buffer,
    Registers,
    cuda,
    device_function,
    load_pack,
    pack_size,
    store_pack,
)
from refnet.cuda.runtime.launch import Kernel, KernelFactory, ceil_div, launch
from refnet.cuda.runtime.layout import WARP

BLOCK = 256


def launch_shares(factory: KernelFactory, x: DeviceArray, *args: Any, **constants: Any) -> None:
    """Run `factory(real, per_thread, **constants)` on `(x, *args)`, a thread for each share."""
    if x.size:
        real = compute_type(x.dtype).type
        per_thread = max(4, 16 // x.dtype.itemsize)  # whole packs, and whole draws for dropout
        kernel = factory(real, per_thread, **constants)
        launch_each(kernel, ceil_div(x.size, per_thread), x, *args, real=real)


def launch_each(kernel: Kernel, threads: int, *args: Any, real: type = float64) -> None:
    """Run `kernel` on this many threads, and on the spare ones that fill the last block."""
    if threads:
        block = min(BLOCK, WARP * ceil_div(threads, WARP))
        launch(kernel, (ceil_div(threads, block), 1), block, *args, real=real)


@device_function
def thread_index() -> int:
    return cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x


@device_function
def share_start(values: Registers) -> int:
    """The index of the element that values[0] stands for."""
    return thread_index() * len(values)


@device_function
def load_share(values: Registers, x: Buffer) -> None:
    start = share_start(values)
    if start + len(values) <= len(x):
        for k in range(0, len(values), pack_size(x)):
            load_pack(values, k, x, start + k, pack_size(x))
    else:
        for k in range(len(values)):
            values[k] = 0
            if start + k < len(x):
                values[k] = x[uint64(start + k)]


@device_function
def store_share(y: Buffer, values: Registers) -> None:
    start = share_start(values)
    if start + len(values) <= len(y):
        for k in range(0, len(values), pack_size(y)):
            store_pack(values, k, y, start + k, pack_size(y))
    else:
        for k in range(len(values)):
            if start + k < len(y):
                y[uint64(start + k)] = values[k]
