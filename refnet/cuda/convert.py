"""Filling arrays and changing their type, without a trip to the host.

The plain kernels compute in float32 or float64, and the back end converts 16-bit arrays around
them. A GPU has instructions for that, which not every compiler can reach. So here it is done by
hand, as IEEE 754 defines it:

    float16    s eeeee ffffffffff      ±1.f × 2 ** (e - bias), or ±0.f × 2 ** (1 - bias) if e is 0.
    bfloat16   s eeeeeeee fffffff      The largest e stands for infinity, or NaN if f is not 0.
"""

import math

import numpy as np
from numba import cuda
from numpy import float64
from numpy.typing import DTypeLike

from refnet._util.dtypes import compute_type, is_float_type
from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty

SIGN, NAN = 0x8000, 0x7FFF
FRACTION_BITS_AND_BIAS = {"float16": (10, 15), "bfloat16": (7, 127)}


def full(shape: tuple[int, ...], value: float, dtype: DTypeLike) -> DeviceArray:
    """As `np.full`. For a 16-bit float the value must be 0, whose bits are all 0 as well."""
    y = empty(shape, dtype)
    blocks, threads = cover(y.size)
    launch(full_kernel)[blocks, threads](float(value), y.reshape(-1))
    return y


@cuda.jit
def full_kernel(value: float, y: Array) -> None:
    i = cuda.grid(1)
    if i < len(y):
        y[i] = value


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    return full(shape, 0, dtype)


def cast(x: DeviceArray, dtype: DTypeLike) -> DeviceArray:
    """x as another type, rounded once."""
    if x.dtype == dtype:
        return x
    if source := FRACTION_BITS_AND_BIAS.get(x.dtype.name):
        wide = empty(x.shape, np.float32)
        blocks, threads = cover(x.size)
        launch(widen_kernel)[blocks, threads](x.reshape(-1), *source, wide.reshape(-1))
        return cast(wide, dtype)
    y = empty(x.shape, dtype)
    blocks, threads = cover(x.size)
    if target := FRACTION_BITS_AND_BIAS.get(y.dtype.name):
        launch(round_kernel)[blocks, threads](x.reshape(-1), *target, y.reshape(-1))
    else:
        launch(cast_kernel)[blocks, threads](x.reshape(-1), y.reshape(-1))
    return y


@cuda.jit
def cast_kernel(x: Array, y: Array) -> None:
    i = cuda.grid(1)
    if i < len(x):
        y[i] = x[i]


@cuda.jit
def widen_kernel(bits: Array, fraction_bits: int, bias: int, y: Array) -> None:
    """One thread finds the number that one element's 16 bits stand for."""
    i = cuda.grid(1)
    if i < len(bits):
        one = 1 << fraction_bits
        e, f = (bits[i] & 0x7FFF) >> fraction_bits, bits[i] & (one - 1)
        if e == 2 * bias + 1:
            magnitude = math.nan if f else math.inf
        elif e == 0:
            magnitude = math.ldexp(float64(f), 1 - bias - fraction_bits)
        else:
            magnitude = math.ldexp(float64(one + f), int(e) - bias - fraction_bits)
        y[i] = -magnitude if bits[i] & SIGN else magnitude


@cuda.jit
def round_kernel(x: Array, fraction_bits: int, bias: int, bits: Array) -> None:
    """One thread rounds one element to the nearest 16-bit float, and a tie to the even one."""
    i = cuda.grid(1)
    if i < len(x):
        value = float64(x[i])
        if math.isnan(value):
            bits[i] = NAN
            return
        magnitude = min(abs(value), math.ldexp(1.0, bias + 1))  # which has the bits of infinity
        e = math.frexp(max(magnitude, math.ldexp(1.0, 1 - bias)))[1] - 1 + bias
        significand = round(math.ldexp(magnitude, fraction_bits + bias - e))
        # The significand's leading 1 lands on the exponent, and so does a carry out of it.
        sign = SIGN if math.copysign(1.0, value) < 0 else 0
        bits[i] = sign + ((e - 1) << fraction_bits) + significand


def to_labels(target: DeviceArray, classes: int, ignore_label: int | None) -> DeviceArray | None:
    """int64 labels with -1 for "ignored", or None if any is not a class.

    The host has to wait for the kernel, to read the flag that it sets for an invalid label.
    """
    if is_float_type(target.dtype):
        target = cast(target, compute_type(target.dtype))
    labels, invalid = empty((target.size,), np.int64), full((), 0, np.int32)
    ignored = math.nan if ignore_label is None else float(ignore_label)  # Nothing equals NaN.
    blocks, threads = cover(target.size)
    launch(to_labels_kernel)[blocks, threads](target.reshape(-1), classes, ignored, labels, invalid)
    return None if float(invalid) else labels.reshape(target.shape)


@cuda.jit
def to_labels_kernel(
    target: Array, classes: int, ignored: float, labels: Array, invalid: Array
) -> None:
    i = cuda.grid(1)
    if i < len(target):
        value = float64(target[i])
        if value == ignored:
            labels[i] = -1
        elif 0 <= value < classes and value == math.floor(value):
            labels[i] = value
        else:
            invalid[0] = 1
