"""Converting to and from bfloat16 in a kernel, with instructions that every GPU has.

A bfloat16 is the upper half of a float32: the same sign and exponent, and 7 bits of the fraction.

    float32    s eeeeeeee fffffff ffffffffffffffff
    bfloat16   s eeeeeeee fffffff

Numba has the type, but converts it by calling CUDA C++, which it compiles again for each kernel.
Importing this file replaces those conversions with ones that give the same numbers, so that
`np.float32(x[i])` widens an element and `y[i] = value` rounds one. It also lets local and shared
arrays hold the type.
"""

from typing import Any

from llvmlite import ir

# Importing bf16 registers Numba's own conversions. They must come first, for ours to replace them.
from numba.cuda import bf16, cgutils, types  # noqa: F401
from numba.cuda.extending import lower_cast

from refnet.compiler.numba import patches

HALF, WORD, FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
NAN = 0x7FFF  # what CUDA's own conversions make of every NaN
TOWARD_ZERO = {
    "float64": "llvm.nvvm.d2f.rz",
    "int64": "llvm.nvvm.ll2f.rz",
    "uint64": "llvm.nvvm.ull2f.rz",
}


@lower_cast(types.bfloat16, types.float32)
@lower_cast(types.bfloat16, types.float64)
def _widen(context: Any, builder: Any, source: Any, target: Any, half: Any) -> Any:
    value = builder.bitcast(builder.shl(builder.zext(half, WORD), WORD(16)), FLOAT)
    return context.cast(builder, value, types.float32, target)


@lower_cast(types.float32, types.bfloat16)
def _round(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    """Round to nearest even, by adding just enough to carry into the upper half.

    Adding 0x7FFF carries if the lower half is past the tie, 0x8000. An odd upper half adds 1 more,
    so that a tie carries too. A carry out of the fraction raises the exponent, up to infinity.
    """
    bits = builder.bitcast(value, WORD)
    odd = builder.and_(builder.lshr(bits, WORD(16)), WORD(1))
    upper = builder.lshr(builder.add(bits, builder.add(odd, WORD(0x7FFF))), WORD(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, WORD(NAN), upper), HALF)


@lower_cast(types.float64, types.bfloat16)
@lower_cast(types.int64, types.bfloat16)
@lower_cast(types.uint64, types.bfloat16)
def _round_once(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    """Go through float32 by rounding to odd: toward zero, with the last bit set if any was lost.

    Rounding to nearest could land on a tie of the second rounding, which might then break it the
    wrong way. No tie is odd (Boldo and Melquiond, 2008).
    """
    signature = ir.FunctionType(FLOAT, [value.type])
    truncate = cgutils.get_or_insert_function(builder.module, signature, TOWARD_ZERO[source.name])
    single = builder.call(truncate, [value])
    back = context.cast(builder, single, types.float32, source)
    compare = builder.fcmp_ordered if source == types.float64 else builder.icmp_unsigned
    lost = builder.zext(compare("!=", back, value), WORD)
    odd = builder.bitcast(builder.or_(builder.bitcast(single, WORD), lost), FLOAT)
    return context.cast(builder, odd, types.float32, target)


@lower_cast(types.IntegerLiteral, types.bfloat16)
def _round_literal(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    """Numba's own conversion keeps the wrong half of the float32, so small integers become 0."""
    value = context.cast(builder, value, source, types.int64)
    return context.cast(builder, value, types.int64, target)


patches.allow_bfloat16_arrays()
