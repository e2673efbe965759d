"""Vectorised loads and stores, which move several neighbouring elements in one instruction.

CUDA C++ gets these from types such as `float4`. Numba never emits a 128-bit access by itself, so
these intrinsics build the LLVM vector operation by hand. A vector's address must be a multiple of
its size in bytes, or of 16 if it is larger than that.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

from refnet.compiler.numba.bfloat16 import (  # and its conversions, which `cast` then finds
    HALF,
    WORD,
)


@intrinsic
def vec_size_of(typing_context: Any, array: Any) -> Any:
    """vec_size_of(array) is how many of its elements fill 128 bits, as a compile-time constant."""
    count = 128 // array.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.int64, count)

    return types.IntegerLiteral(count)(array), generate


@intrinsic
def load_vector(
    typing_context: Any, values: Any, k: Any, array: Any, offset: Any, count: Any
) -> Any:
    """values[k : k + count] = array[offset : offset + count]. `count` must be a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None  # Numba then tries again, with the constant's value as part of its type.

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slots, pointer, alignment = _locate(context, builder, signature, args)
        vector = builder.load(pointer, align=alignment)
        items = [builder.extract_element(vector, WORD(lane)) for lane in range(vector.type.count)]
        if array.dtype.bitwidth == 16:
            halves = [half for word in items for half in (word, builder.lshr(word, WORD(16)))]
            items = [builder.trunc(half, HALF) for half in halves]
        for item, slot in zip(items, slots, strict=True):
            builder.store(context.cast(builder, item, array.dtype, values.dtype), slot)

    return types.void(values, types.int64, array, types.int64, count), generate


@intrinsic
def store_vector(
    typing_context: Any, values: Any, k: Any, array: Any, offset: Any, count: Any
) -> Any:
    """array[offset : offset + count] = values[k : k + count]. `count` must be a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slots, pointer, alignment = _locate(context, builder, signature, args)
        items = [context.cast(builder, builder.load(s), values.dtype, array.dtype) for s in slots]
        if array.dtype.bitwidth == 16:
            halves = [builder.zext(half, WORD) for half in items]
            pairs = zip(halves[::2], halves[1::2], strict=True)
            items = [builder.or_(low, builder.shl(high, WORD(16))) for low, high in pairs]
        vector = pointer.type.pointee(ir.Undefined)
        for lane, item in enumerate(items):
            vector = builder.insert_element(vector, item, WORD(lane))
        builder.store(vector, pointer, align=alignment)

    return types.void(values, types.int64, array, types.int64, count), generate


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[list, Any, int]:
    """Each element's address in `values`, and the vector's address in `array` and alignment."""
    values_type, _, array_type, _, count_type = signature.args
    values, k, array, offset, _ = args
    count, bits = count_type.literal_value, array_type.dtype.bitwidth

    first = builder.gep(context.make_array(values_type)(context, builder, values).data, [k])
    slots = [builder.gep(first, [WORD(lane)]) for lane in range(count)]

    start = builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])
    # An instruction moves at most four items, so 16-bit ones travel in pairs, two to a word.
    item, items = (WORD, count // 2) if bits == 16 else (start.type.pointee, count)
    pointer = builder.bitcast(start, ir.VectorType(item, items).as_pointer())
    return slots, pointer, min(16, count * bits // 8)
