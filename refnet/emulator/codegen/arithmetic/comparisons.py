"""The ISA's "Comparison and Selection Instructions", with their half-precision forms."""

from collections.abc import Callable

import numpy as np

from refnet.emulator.codegen.arithmetic import rounding
from refnet.emulator.codegen.arithmetic.formats import FORMATS, PRED, bits_of, join
from refnet.emulator.codegen.arithmetic.operations import Form, Function, Operation

_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    # For unsigned integers: lower, lower or same, higher, higher or same.
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_COMPARISONS: dict[str, Function] = _COMPARISONS | {
    "ne": lambda a, b: (a < b) | (a > b),
    # A final u means "or unordered": true if either side is NaN.
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
_COMBINATIONS: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _comparison(form: Form) -> Function:
    """Compares two registers. For a packed type it gives each lane a row of results."""
    source = FORMATS[form.types[-1]]
    found = form.choice(_FLOAT_COMPARISONS if source.is_float else _COMPARISONS)
    assert found
    compare = rounding.flushing_sources(found) if "ftz" in form.flags else found
    if source.register == source.element:
        return compare
    return lambda a, b: compare(source.unpack(a), source.unpack(b))


def _combined(form: Form, test: Function) -> Function:
    """With .and, .or or .xor, a third source is a predicate to combine the result with."""
    combine = form.choice(_COMBINATIONS)
    return (lambda a, b, c: combine(test(a, b).T, c).T) if combine else test


def _sources(form: Form) -> tuple[np.dtype, ...]:
    return (form.dtype, form.dtype, PRED) if form.choice(_COMBINATIONS) else (form.dtype,) * 2


def _set_predicate(form: Form) -> Operation:
    """In p|q, q is the opposite of p, or for a packed type the result for the upper halves."""
    compare = _comparison(form)
    p, q = compare, lambda a, b: ~compare(a, b)
    if FORMATS[form.types[0]].packed == 2:
        p, q = lambda a, b: compare(a, b)[:, 0], lambda a, b: compare(a, b)[:, 1]
    return Operation(_combined(form, p), PRED, _sources(form), second=_combined(form, q))


def _set(form: Form) -> Operation:
    """True is 1.0 in a floating-point type, and all ones in an integer type."""
    test, (target, source) = _combined(form, _comparison(form)), (FORMATS[t] for t in form.types)
    ones = ~np.zeros(1, f"u{target.register.itemsize // source.packed}")
    true = bits_of(np.ones(1, target.element)) if target.is_float else ones

    def set_(*sources: np.ndarray) -> np.ndarray:
        result = test(*sources) * true
        return result if source.packed == 1 else join(result)

    return Operation(set_, target.register, _sources(form))


def _select_by_predicate(form: Form) -> Operation:
    return Operation(lambda a, b, c: np.where(c, a, b), form.dtype, (form.dtype, form.dtype, PRED))


def _select_by_sign(form: Form) -> Operation:
    dtype, flushes = FORMATS[form.types[0]].register, "ftz" in form.flags

    def select(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return np.where((rounding.flush(c) if flushes else c) >= 0, a, b)

    return Operation(select, dtype, (dtype, dtype, form.dtype))


SYNTAX: dict[str, Callable[[Form], Operation]] = {
    "setp.eq|ne{.boolop}.bits": _set_predicate,
    "setp.cmp{.boolop}.int": _set_predicate,
    "setp.lo|ls|hi|hs{.boolop}.unsigned": _set_predicate,
    "setp.fcmp{.boolop}{.ftz}.f32|f16|f16x2": _set_predicate,
    "setp.fcmp{.boolop}.f64|bf16|bf16x2": _set_predicate,
    "set.eq|ne{.boolop}.u32|s32|f32|f16|bf16.bits": _set,
    "set.cmp{.boolop}.u32|s32|f32|f16|bf16.int": _set,
    "set.lo|ls|hi|hs{.boolop}.u32|s32|f32.unsigned": _set,
    "set.fcmp{.boolop}{.ftz}.u32|s32|f32|f16.f32": _set,
    "set.fcmp{.boolop}.u32|s32|f32|f16.f64": _set,
    "set.fcmp{.boolop}.bf16.f16|f32|f64": _set,
    "set.fcmp{.boolop}{.ftz}.u16|s16|u32|s32|f16.f16": _set,
    "set.fcmp{.boolop}.u16|s16|u32|s32|bf16.bf16": _set,
    "set.fcmp{.boolop}{.ftz}.u32|s32|f16x2.f16x2": _set,
    "set.fcmp{.boolop}.u32|s32|bf16x2.bf16x2": _set,
    "selp.bits|int|f32|f64": _select_by_predicate,
    "slct.bits|int|f32|f64.s32": _select_by_sign,
    "slct{.ftz}.bits|int|f32|f64.f32": _select_by_sign,
}
