"""Loads and stores of several neighbouring elements, a pack, in one instruction.

Numba never emits a 128-bit access by itself, so these build the LLVM vector operation by hand.
The first element of a pack must lie at a multiple of the pack's size, or of 16 bytes if less.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

WORD, HALF = ir.IntType(32), ir.IntType(16)


@intrinsic
def pack_size(typing_context: Any, array: Any) -> Any:
    """pack_size(array): how many of its elements fill 128 bits, as a compile-time constant."""
    count = 128 // array.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.int64, count)

    return types.IntegerLiteral(count)(array), generate


@intrinsic
def load_pack(typing_context: Any, values: Any, k: Any, array: Any, offset: Any, count: Any) -> Any:
    """load_pack(values, k, array, offset, count): values[k:][:count] = array[offset:][:count]."""
    if not isinstance(count, types.IntegerLiteral):
        return None  # Numba then asks again, with the constant's value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slots, pointer, alignment = _locate(context, builder, signature, args)
        pack = builder.load(pointer, align=alignment)
        items = [builder.extract_element(pack, WORD(lane)) for lane in range(pack.type.count)]
        if array.dtype == types.float16:
            halves = [half for word in items for half in (word, builder.lshr(word, WORD(16)))]
            items = [builder.trunc(half, HALF) for half in halves]
        for item, slot in zip(items, slots, strict=True):
            builder.store(context.cast(builder, item, array.dtype, values.dtype), slot)

    return types.void(values, types.int64, array, types.int64, count), generate


@intrinsic
def store_pack(
    typing_context: Any, values: Any, k: Any, array: Any, offset: Any, count: Any
) -> Any:
    """store_pack(values, k, array, offset, count): array[offset:][:count] = values[k:][:count]."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slots, pointer, alignment = _locate(context, builder, signature, args)
        items = [context.cast(builder, builder.load(s), values.dtype, array.dtype) for s in slots]
        if array.dtype == types.float16:
            halves = [builder.zext(half, WORD) for half in items]
            pairs = zip(halves[::2], halves[1::2], strict=True)
            items = [builder.or_(low, builder.shl(high, WORD(16))) for low, high in pairs]
        pack = pointer.type.pointee(ir.Undefined)
        for lane, item in enumerate(items):
            pack = builder.insert_element(pack, item, WORD(lane))
        builder.store(pack, pointer, align=alignment)

    return types.void(values, types.int64, array, types.int64, count), generate


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[list, Any, int]:
    """The addresses of the pack's slots in `values`, its address in `array`, and its alignment."""
    values_type, _, array_type, _, count_type = signature.args
    values, k, array, offset, _ = args
    count, bits = count_type.literal_value, array_type.dtype.bitwidth

    first = builder.gep(context.make_array(values_type)(context, builder, values).data, [k])
    slots = [builder.gep(first, [WORD(lane)]) for lane in range(count)]

    start = builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])
    # An instruction moves at most four items, so float16 travels in pairs, two to a word.
    vector = (WORD, count // 2) if bits == 16 else (start.type.pointee, count)
    pointer = builder.bitcast(start, ir.VectorType(*vector).as_pointer())
    return slots, pointer, min(16, count * bits // 8)
