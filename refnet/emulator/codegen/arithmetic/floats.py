"""The ISA's "Floating-Point Instructions" and "Half Precision Floating-Point Instructions"."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from refnet.emulator.codegen.arithmetic import rounding
from refnet.emulator.codegen.arithmetic.formats import F64, FORMATS, PRED, U64, bits_of
from refnet.emulator.codegen.arithmetic.operations import Form, Function, Operation


@cache
def fused_multiply_add() -> Function:
    """a * b + c with a single rounding, which NumPy lacks. It is the processor's own."""
    import numba
    from llvmlite import ir
    from numba.extending import intrinsic

    @intrinsic
    def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            function_type = ir.FunctionType(args[0].type, [args[0].type] * 3)
            function = builder.module.declare_intrinsic("llvm.fma", [args[0].type], function_type)
            return builder.call(function, args)

        return a(a, a, a), generate

    return numba.vectorize(["f4(f4, f4, f4)", "f8(f8, f8, f8)"])(lambda a, b, c: fma(a, b, c)).ufunc


def _operation(form: Form, function: Function, arity: int) -> Operation:
    """Wrap a function of numbers in what the modifiers and the type ask for."""
    if "ftz" in form.flags:
        function = rounding.flushing_sources(function)
    function = FORMATS[form.types[0]].on_registers(rounding.finishing(function, set(form.flags)))
    return Operation(function, form.dtype, (form.dtype,) * arity)


def _plain(function: Function, arity: int) -> Callable[[Form], Operation]:
    return lambda form: _operation(form, function, arity)


def _sum(form: Form) -> Operation:
    mode, subtracts = rounding.mode_of(form), form.opcode == "sub"

    def directed(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return rounding.round_sum(
            a.astype(F64), (-b if subtracts else b).astype(F64), a.dtype, mode
        )

    nearest = np.subtract if subtracts else np.add
    return _operation(form, nearest if mode == "rn" else directed, 2)


def _fma(form: Form) -> Operation:
    mode, dtype = rounding.mode_of(form), FORMATS[form.types[0]].element

    def from_float64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        exact_product = a.astype(F64) * b.astype(F64)
        return rounding.round_sum(exact_product, c.astype(F64), dtype, mode)

    def by_fractions(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        fma = fused_multiply_add()
        nearest = -fma(-a, b, -c) if mode == "rm" else fma(a, b, c)  # rounding down, x - x is -0
        return rounding.round_by_fractions(
            nearest, lambda d, a, b, c: a * b + c - d, (a, b, c), mode
        )

    if mode == "rn" and dtype.itemsize >= 4:
        return _operation(form, fused_multiply_add(), 3)
    return _operation(form, by_fractions if dtype == F64 else from_float64, 3)


def _rounded(function: np.ufunc, residual: Function) -> Callable[[Form], Operation]:
    """For mul, div, rcp and sqrt. `residual` has the sign of the exact result minus the rounded."""

    def directed(mode: str, *sources: np.ndarray) -> np.ndarray:
        wide = function(*(source.astype(F64) for source in sources))
        if sources[0].dtype != F64:  # float64 has bits enough to show a float32's error
            return rounding.narrow(wide, sources[0].dtype, mode)
        result = rounding.round_by_fractions(wide, residual, sources, mode)
        return np.where(sources[-1] == 0, wide, result)  # dividing by zero is no overflow

    def build(form: Form) -> Operation:
        mode = rounding.mode_of(form)
        return _operation(form, function if mode == "rn" else partial(directed, mode), function.nin)

    return build


def _fast_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """div.approx multiplies by 1 / b, which it takes for zero where that would be subnormal."""
    return a / np.where(np.abs(b) > 2.0**126, b * np.inf, b)


_APPROXIMATED: dict[str, Function] = {
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


def _approximation(form: Form) -> Operation:
    """A GPU's result is within some stated error of this one, which is rounded from float64."""
    function = _APPROXIMATED[form.opcode]
    return _operation(form, lambda x: rounding.narrow(function(x.astype(F64)), x.dtype, "rn"), 1)


def _coarse_approximation(form: Form) -> Operation:
    """The first guess for Newton's method reads and writes only the upper word of a float64."""
    function, upper_word = _APPROXIMATED[form.opcode], np.uint64(0xFFFFFFFF_00000000)

    def approximate(x: np.ndarray) -> np.ndarray:
        result = rounding.flush(function(rounding.flush((x & upper_word).view(F64))))
        return bits_of(rounding.canonical_nans(result)) & upper_word

    return Operation(lambda x: approximate(bits_of(x)), U64, (F64,))


def _extremum(form: Form) -> Operation:
    """A NaN loses to a number, unless .NaN is given, and -0 is less than +0."""
    is_max, keeps_nan = form.opcode == "max", "NaN" in form.flags
    propagating, ignoring = (np.maximum, np.fmax) if is_max else (np.minimum, np.fmin)

    def extremum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = propagating(a, b)
        if np.abs(result).min() > 0:  # the usual case: no zero and no NaN
            return result
        if keeps_nan:
            result = rounding.canonical_nans(result)
        else:  # fmax may keep a signalling NaN, but none survives a multiplication
            result = ignoring(a * a.dtype.type(1), b * b.dtype.type(1))
        sign_if_opposite_zeros = (bits_of(a) ^ bits_of(b)) * (a == b)
        bits = bits_of(result) | sign_if_opposite_zeros
        return (bits ^ sign_if_opposite_zeros if is_max else bits).view(a.dtype)

    def with_xor_of_signs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        magnitude = extremum(np.abs(a), np.abs(b))
        is_negative = (np.signbit(a) ^ np.signbit(b)) & ~np.isnan(magnitude)
        return np.where(is_negative, -magnitude, magnitude)

    return _operation(form, with_xor_of_signs if "xorsign" in form.flags else extremum, 2)


def _is_subnormal(x: np.ndarray) -> np.ndarray:
    return (x != 0) & (np.abs(x) < rounding.limits(x.dtype).tiny)


_PROPERTIES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: ~np.isnan(x),
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & ~_is_subnormal(x),  # PTX counts zero as normal
    "subnormal": _is_subnormal,
}


def _test_property(form: Form) -> Operation:
    return Operation(_PROPERTIES[form.flags[0]], PRED, (form.dtype,))


_multiply = _rounded(np.multiply, lambda d, a, b: a * b - d)
_divide = _rounded(np.divide, lambda d, a, b: a / b - d)
_reciprocal = _rounded(np.reciprocal, lambda d, a: 1 / a - d)
_square_root = _rounded(np.sqrt, lambda d, a: a - d * d)

SYNTAX: dict[str, Callable[[Form], Operation]] = {
    "add|sub{.rnd}{.ftz}{.sat}.f32": _sum,
    "add|sub{.rnd}.f64": _sum,
    "add|sub{.rn}{.ftz}{.sat}.f16|f16x2": _sum,
    "add|sub{.rn}.bf16|bf16x2": _sum,
    "mul{.rnd}{.ftz}{.sat}.f32": _multiply,
    "mul{.rnd}.f64": _multiply,
    "mul{.rn}{.ftz}{.sat}.f16|f16x2": _multiply,
    "mul{.rn}.bf16|bf16x2": _multiply,
    "fma|mad.rnd{.ftz}{.sat}.f32": _fma,
    "fma|mad.rnd.f64": _fma,
    "fma.rn{.ftz}{.sat|relu}.f16|f16x2": _fma,
    "fma.rn{.relu}.bf16|bf16x2": _fma,
    "div.approx{.ftz}.f32": _plain(_fast_divide, 2),
    "div.rnd|full{.ftz}.f32": _divide,
    "div.rnd.f64": _divide,
    "rcp.rnd|approx{.ftz}.f32": _reciprocal,
    "rcp.rnd.f64": _reciprocal,
    "sqrt.rnd|approx{.ftz}.f32": _square_root,
    "sqrt.rnd.f64": _square_root,
    "rsqrt|sin|cos|lg2|ex2.approx{.ftz}.f32": _approximation,
    "rsqrt.approx.f64": _approximation,
    "ex2.approx.f16|f16x2": _approximation,
    "ex2.approx.ftz.bf16|bf16x2": _approximation,
    "tanh.approx.f32|f16|f16x2|bf16|bf16x2": _approximation,
    "rcp|rsqrt.approx.ftz.f64": _coarse_approximation,
    "abs{.ftz}.f32|f16|f16x2": _plain(np.abs, 1),
    "abs.f64|bf16|bf16x2": _plain(np.abs, 1),
    "neg{.ftz}.f32|f16|f16x2": _plain(np.negative, 1),
    "neg.f64|bf16|bf16x2": _plain(np.negative, 1),
    "min|max{.ftz}{.NaN}.f32|f16|f16x2": _extremum,
    "min|max{.ftz}{.NaN}.xorsign.abs.f32|f16|f16x2": _extremum,
    "min|max{.NaN}.bf16|bf16x2": _extremum,
    "min|max{.NaN}.xorsign.abs.bf16|bf16x2": _extremum,
    "min|max.f64": _extremum,
    "copysign.f32|f64": _plain(lambda sign, magnitude: np.copysign(magnitude, sign), 2),
    "testp.finite|infinite|number|notanumber|normal|subnormal.f32|f64": _test_property,
}
