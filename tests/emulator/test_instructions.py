"""Single instructions, against the definitions in NVIDIA's PTX manual."""

from fractions import Fraction

import numpy as np
import pytest

from refnet.emulator import KernelError
from refnet.emulator.lanes import Lanes
from refnet.emulator.machine import Machine
from refnet.emulator.memory import Memory
from refnet.emulator.parser import parse


def execute(body, result):
    declarations = ".reg .pred %p<3>; .reg .b16 %rs<3>; .reg .b32 %r<4>; .reg .b64 %rd<3>;"
    machine = Machine(parse(f".visible .entry k() {{ {declarations} {body}; ret; }}"))
    lanes = Lanes((1, 1, 1), (1, 1, 1), range(1), Memory())
    with np.errstate(all="ignore"):
        machine.run(lanes)
    return lanes.read("%rd1" if np.dtype(result).itemsize == 8 else "%r1", np.dtype(result))[0]


def f(value):
    return f"0f{np.float32(value).view(np.uint32):08X}"


ULP = 2.0**-23


@pytest.mark.parametrize(
    ("body", "result", "expected"),
    [
        (f"fma.rn.f32 %r1, {f(1 + ULP)}, {f(1 - ULP)}, {f(-1)}", "f4", -(ULP**2)),
        (f"add.rm.f32 %r1, {f(1)}, {f(-1e-30)}", "f4", 1 - ULP / 2),
        (f"add.rp.f32 %r1, {f(1)}, {f(1e-30)}", "f4", 1 + ULP),
        (f"sub.rz.f32 %r1, {f(-1)}, {f(-1e-30)}", "f4", -1 + ULP / 2),
        (f"mul.rz.f32 %r1, {f(3e38)}, {f(2)}", "f4", np.finfo("f4").max),
        (f"max.f32 %r1, {f(np.nan)}, {f(2)}", "f4", 2),
        (f"ex2.approx.ftz.f32 %r1, {f(-130)}", "f4", 0),
        (f"ex2.approx.f32 %r1, {f(-130)}", "f4", 2.0**-130),
        (f"cvt.sat.f32.f32 %r1, {f(np.nan)}", "f4", 0),
        (f"cvt.rzi.s32.f32 %r1, {f(1e20)}", "i4", 2**31 - 1),
        (f"cvt.rzi.u32.f32 %r1, {f(-5)}", "u4", 0),
        (f"cvt.rni.s32.f32 %r1, {f(2.5)}", "i4", 2),
        (f"copysign.f32 %r1, {f(-1)}, {f(3)}", "f4", -3),
        ("mov.u32 %r2, 255; cvt.s32.s8 %r1, %r2", "i4", -1),
        ("div.s32 %r1, -7, 2", "i4", -3),
        ("rem.s32 %r1, -7, 2", "i4", -1),
        ("shr.s32 %r1, -8, 99", "i4", -1),
        ("shl.b32 %r1, 1, 32", "u4", 0),
        ("mul.hi.u64 %rd1, -1, -1", "u8", 2**64 - 2),
        ("mad.wide.s32 %rd1, -2147483648, 4, 1", "i8", 1 - 2**33),
        ("bfe.s32 %r1, 0xF0, 4, 4", "i4", -1),
        ("bfe.u32 %r1, 0xABCD, 4, 8", "u4", 0xBC),
        ("bfi.b32 %r1, 0xFF, 0x1000, 4, 4", "u4", 0x10F0),
        ("mov.b64 {%r2, %r3}, 0x100000002; mov.b64 %rd1, {%r3, %r2}", "u8", 0x200000001),
        (f"setp.ne.f32 %p1, {f(np.nan)}, {f(0)}; selp.b32 %r1, 1, 2, %p1", "i4", 2),
        (f"setp.geu.f32 %p1, {f(np.nan)}, {f(0)}; selp.b32 %r1, 1, 2, %p1", "i4", 1),
        (
            "mov.u32 %r1, 5; setp.lt.u32 %p1, -1, 0; @%p1 mov.u32 %r1, 6; @!%p1 neg.s32 %r1, %r1",
            "i4",
            -5,
        ),
    ],
)
def test_instruction(body, result, expected):
    assert execute(body, result) == expected


def test_float64_fma_rounds_once():
    a = 1 + 2**-30
    literal, minus = (f"0d{np.float64(v).view(np.uint64):016X}" for v in (a, -(a * a)))
    exact = Fraction(a) ** 2 - Fraction(a * a)
    assert execute(f"fma.rn.f64 %rd1, {literal}, {literal}, {minus}", "f8") == float(exact) != 0


@pytest.mark.parametrize(
    "name",
    [
        "wmma.load.a.f16",
        "add.sat.s32",
        "fma.rm.f64",
        "ld.acquire.u32",
        "cvt.rz.f32.s32",
        "bar.arrive",
    ],
)
def test_an_unknown_instruction_or_modifier_is_named(name):
    with pytest.raises(KernelError, match=f"does not know the PTX instruction '{name}'"):
        execute(f"{name} %r1, %r2, %r3", "u4")


def test_an_unknown_register_is_named():
    with pytest.raises(KernelError, match="does not know the PTX operand '%clock'"):
        execute("mov.u32 %r1, %clock", "u4")
