import math

import pytest

from refnet.emulator import KernelError
from refnet.emulator.codegen.arithmetic import conversions
from tests.emulator.codegen.arithmetic.harness import check, evaluate, execute, forms, name_of
from tests.emulator.codegen.arithmetic.values import (
    FLOATS,
    bounds,
    clamp,
    element,
    finish,
    flush,
    largest,
    round_to,
    width,
)

FORMS = forms(conversions.SYNTAX, "cvt")
TO_WHOLE = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}


def cannot_saturate(form):
    if "sat" not in form.flags or "pack" in form.flags or FLOATS.keys() & set(form.types):
        return False
    return all(clamp(bound, form.types[0]) == bound for bound in bounds(form.types[1]))


def convert(x, target, source, flags):
    x = flush(x, source, flags) if source == "f32" else x
    for flag in TO_WHOLE.keys() & flags:
        x = math.copysign(TO_WHOLE[flag](x), x) if math.isfinite(x) else x

    if target in FLOATS:
        x = round_to(x, target, flags)
        if "satfinite" in flags and math.isinf(x):
            x = math.copysign(largest(target), x)
        return finish(x, target, flags if target == "f32" else flags - {"ftz"})
    if math.isnan(x):
        return 1 << width(target) - 1 if source == "f64" or width(target) == 64 else 0
    return int(clamp(x, target)) if source in FLOATS or "sat" in flags else x


def define(form):
    (target, source, *rest), flags = form.types, set(form.flags)

    def one(x):
        return convert(x, element(target), element(source), flags)

    def pack(a, b, c=0):
        size = 2 ** width(target)
        return (c * size + one(a) % size) * size + one(b) % size

    if "pack" in flags:
        return "b32", [source, source, *rest], pack
    if source.endswith("x2"):
        return target, [source], lambda pair: tuple(map(one, pair))
    if target.endswith("x2"):
        return target, [source] * 2, lambda a, b: (one(b), one(a))
    return target, [source], one


@pytest.mark.parametrize("target", sorted({form.types[0] for form in FORMS}))
def test_conversion(target):
    check([f for f in FORMS if f.types[0] == target and not cannot_saturate(f)], define, 200)


def test_saturation_is_refused_where_every_value_fits():
    names = [name_of(form) for form in FORMS if cannot_saturate(form)]
    assert {"cvt.sat.s32.u16", "cvt.sat.u8.u8"} < set(names)
    for name in names:
        with pytest.raises(KernelError, match=f"does not know the PTX instruction '{name}'"):
            evaluate(f"{name} d0, d0", "b64")


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        # Just over halfway, by a bit that a first rounding to float32 or float64 would lose.
        ("cvt.rn.f16.f64", 0x3FF00200_00000001, 0x3C01),
        ("cvt.rn.bf16.f64", 0x3FF01000_00000001, 0x3F81),
        ("cvt.rn.bf16.s32", 0x40400001, 0x4E81),
        ("cvt.rn.bf16.u64", 0x80800000_00000001, 0x5F01),
        ("cvt.rn.f32.u64", 0x80000080_00000001, 0x5F000001),
        ("cvt.rn.f32.s64", 0x40000040_00000001, 0x5E800001),
        # Exactly halfway.
        ("cvt.rna.tf32.f32", 0x3F801000, 0x3F802000),
        ("cvt.rn.tf32.f32", 0x3F801000, 0x3F800000),
        ("cvt.rn.tf32.f32", 0x3F803000, 0x3F804000),
        # The canonical NaN.
        ("cvt.rn.relu.f16.f32", 0xFFC00000, 0x7FFF),
        ("cvt.rz.relu.bf16.f32", 0xFF800001, 0x7FFF),
    ],
)
def test_ties_and_nans(name, source, expected):
    *_, target_type, source_type = name.split(".")
    assert execute(f"{name} d0, s0", [target_type], [source_type], [[source]]).item() == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("mov.u32 d0, 0x1FF; cvt.s32.s8 d0, d0", -1),
        ("cvt.s8.s32 d0, 0x180", -128),
        ("cvt.u8.s32 d0, -1", 255),
        ("cvt.rni.s16.f32 d0, 0fFF800000", -32768),
        ("cvt.rn.f16.f32 d0, 0fBF800000", 0xBC00),
    ],
)
def test_a_register_may_be_wider_than_its_type(body, expected):
    assert evaluate(body, "s32") == expected
