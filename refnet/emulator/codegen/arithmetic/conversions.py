"""The ISA's cvt. Its first type is that of the result, and its second that of the source."""

from collections.abc import Callable

import numpy as np

from refnet.emulator.codegen.arithmetic import rounding
from refnet.emulator.codegen.arithmetic.formats import (
    F32,
    F64,
    FORMATS,
    S32,
    TF32_BITS,
    U32,
    bits_of,
    join,
    side_by_side,
)
from refnet.emulator.codegen.arithmetic.integers import saturate
from refnet.emulator.codegen.arithmetic.operations import Form, Function, Operation

_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _operation(form: Form, convert: Function) -> Operation:
    """Wrap a conversion of numbers in what the modifiers and the types ask for."""
    target, source = (FORMATS[name] for name in form.types)
    flags = set(form.flags)
    if "ftz" in flags and source.element == F32:
        convert = rounding.flushing_sources(convert)
    if target.is_float:  # .ftz applies only to float32
        convert = rounding.finishing(convert, flags if target.element == F32 else flags - {"ftz"})

    def convert_two(upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        return target.pack(convert(side_by_side(lower, upper)))

    if target.packed > source.packed:
        return Operation(convert_two, target.register, (source.register,) * 2)
    if (target.register, source.register) == (target.element, source.element):
        return Operation(convert, target.register, (source.register,))
    return Operation(
        lambda x: target.pack(convert(source.unpack(x))), target.register, (source.register,)
    )


def _between_integers(form: Form) -> Operation | None:
    dtype = FORMATS[form.types[0]].element
    if "sat" not in form.flags:
        return _operation(form, lambda x: x.astype(dtype))
    always_fits = np.can_cast(form.dtype, dtype)  # and then the ISA forbids .sat
    return None if always_fits else _operation(form, lambda x: saturate(x, dtype))


def _float_to_integer(form: Form) -> Operation:
    """A GPU clamps what is out of range, where a CPU wraps."""
    dtype, to_whole = FORMATS[form.types[0]].element, form.choice(_TO_WHOLE)
    assert to_whole
    limits = np.iinfo(dtype)
    highest_bit = dtype.type(limits.min or limits.max // 2 + 1)
    for_nan = highest_bit if form.dtype == F64 or dtype.itemsize == 8 else dtype.type(0)

    def convert(x: np.ndarray) -> np.ndarray:
        whole = to_whole(x.astype(F64))
        inside = np.maximum(whole, limits.min).astype(dtype)
        return np.where(whole >= limits.max, limits.max, np.where(np.isnan(x), for_nan, inside))

    return _operation(form, convert)


def _integer_to_float(form: Form) -> Operation:
    dtype, mode = FORMATS[form.types[0]].element, rounding.mode_of(form)

    def convert(x: np.ndarray) -> np.ndarray:
        if mode == "rn" and dtype.itemsize >= 4:
            return x.astype(dtype)
        if x.itemsize < 8:
            return rounding.narrow(x.astype(F64), dtype, mode)
        low = x & 0xFFFFFFFF  # float64 holds each half of a 64-bit integer exactly
        return rounding.round_sum((x - low).astype(F64), low.astype(F64), dtype, mode)

    return _operation(form, convert)


def _to_whole_float(form: Form) -> Operation:
    return _operation(form, form.choice(_TO_WHOLE) or (lambda x: x))


def _widen(form: Form) -> Operation:
    dtype = FORMATS[form.types[0]].element
    return _operation(form, lambda x: x.astype(dtype))


def _narrow(form: Form) -> Operation:
    dtype, mode = FORMATS[form.types[0]].element, rounding.mode_of(form)
    largest = np.float32(rounding.limits(dtype).max)

    def convert(x: np.ndarray) -> np.ndarray:
        x = x.astype(F32) if x.itemsize < 4 else x
        if "satfinite" in form.flags:
            x = np.clip(x, -largest, largest)
        return rounding.narrow(x, dtype, mode)

    return _operation(form, convert)


def _to_tf32(form: Form) -> Operation:
    """Add up to half of the last place that is kept, and cut. .rna rounds ties away from zero."""
    largest = (bits_of(np.array([np.finfo(F32).max])) & TF32_BITS).view(F32)

    def convert(x: np.ndarray) -> np.ndarray:
        bits = bits_of(np.clip(x, -largest, largest) if "satfinite" in form.flags else x)
        increment = form.choice({"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0})
        rounded = np.where(np.isnan(x), 0x7FFFFFFF, bits + increment)
        return (rounded & TF32_BITS).view(F32)

    return _operation(form, convert)


def _saturate_and_pack(form: Form) -> Operation:
    """cvt.pack clamps two integers and packs them. Any room above is filled from a third source."""
    dtype = FORMATS[form.types[0]].element

    def pack(upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        return join(saturate(side_by_side(lower, upper), dtype))

    if dtype.itemsize == 2:
        return Operation(pack, U32, (S32, S32))
    return Operation(lambda a, b, c: pack(a, b) | (c << 16), U32, (S32, S32, U32))


SYNTAX: dict[str, Callable[[Form], Operation | None]] = {
    "cvt{.sat}.int|u8|s8.int|u8|s8": _between_integers,
    "cvt.irnd{.ftz}{.sat}.int|u8|s8.f32": _float_to_integer,
    "cvt.irnd{.sat}.int|u8|s8.f16|f64": _float_to_integer,
    "cvt.irnd.int|u8|s8.bf16": _float_to_integer,
    "cvt.rnd{.ftz}{.sat}.f32.int|u8|s8": _integer_to_float,
    "cvt.rnd{.sat}.f16|f64.int|u8|s8": _integer_to_float,
    "cvt.rnd.bf16.int|u8|s8": _integer_to_float,
    "cvt{.irnd}{.sat}.f64.f64": _to_whole_float,
    "cvt{.irnd}{.ftz}{.sat}.f32.f32": _to_whole_float,
    "cvt{.irnd}{.sat}.f16.f16": _to_whole_float,
    "cvt{.irnd}.bf16.bf16": _to_whole_float,
    "cvt{.ftz}{.sat}.f64.f32": _widen,
    "cvt{.ftz}{.sat}.f32.f16": _widen,
    "cvt{.sat}.f64.f16": _widen,
    "cvt{.rnd}{.ftz}.f32.bf16": _widen,
    "cvt{.rnd}.f64.bf16": _widen,
    "cvt.rn{.relu}.f16x2.e4m3x2|e5m2x2": _widen,
    "cvt.rnd{.ftz}{.sat}.f32.f64": _narrow,
    "cvt.rnd{.ftz}{.sat}.f16.f32": _narrow,
    "cvt.rnd{.sat}.f16.f64": _narrow,
    "cvt.rnd{.ftz}.bf16.f32": _narrow,
    "cvt.rnd.bf16.f64": _narrow,
    "cvt{.rnd}.bf16.f16": _narrow,
    "cvt{.rnd}.f16.bf16": _narrow,
    "cvt.rn|rz{.relu}{.satfinite}.f16|f16x2|bf16|bf16x2.f32": _narrow,
    "cvt.rn.satfinite{.relu}.e4m3x2|e5m2x2.f32|f16x2": _narrow,
    "cvt.rna{.satfinite}.tf32.f32": _to_tf32,
    "cvt.rn|rz{.relu}{.satfinite}.tf32.f32": _to_tf32,
    "cvt.pack.sat.u16|s16.s32": _saturate_and_pack,
    "cvt.pack.sat.u8|s8.s32.b32": _saturate_and_pack,
}
