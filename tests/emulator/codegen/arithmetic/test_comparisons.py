import math
import operator

import pytest

from refnet.emulator.codegen.arithmetic import comparisons
from tests.emulator.codegen.arithmetic.harness import check, execute, forms
from tests.emulator.codegen.arithmetic.values import FLOATS, element, flush, width

FOR_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
COMBINATIONS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def define(form):
    relation, source, target = form.flags[0], form.types[-1], form.types[0]
    name, combine = element(source), next(filter(None, map(COMBINATIONS.get, form.flags)), None)

    def holds(a, b):
        if math.isnan(a) or math.isnan(b):
            return relation == "nan" or relation.endswith("u")
        if relation in ("num", "nan"):
            return relation == "num"
        compare = getattr(operator, FOR_UNSIGNED.get(relation, relation[:2]))
        return compare(flush(a, name, form.flags), flush(b, name, form.flags))

    def scalar(a, b, *c):
        truth = combine(holds(a, b), *c) if combine else holds(a, b)
        return float(truth) if form.opcode == "set" and element(target) in FLOATS else -truth

    def packed(a, b, *c):
        lower, upper = (scalar(a[i], b[i], *c) for i in (0, 1))
        return (lower, upper) if form.opcode == "set" else lower

    if form.opcode == "setp":
        target = "pred"
    elif source != name and target != source:
        target = "u16x2"
    return (
        target,
        [source, source, "pred"][: 2 + bool(combine)],
        scalar if source == name else packed,
    )


@pytest.mark.thorough(opcode=["setp"], combined=[False])
@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("opcode", ["setp", "set"])
@pytest.mark.exhaustive(opcode=["setp"], combined=[False])
def test_comparison(opcode, combined):
    """Of the thousands of forms with .and, .or or .xor, only the exhaustive run goes beyond lt."""

    def is_slow(form):
        return "lt" not in form.flags and not COMBINATIONS.keys().isdisjoint(form.flags)

    check([f for f in forms(comparisons.SYNTAX, opcode) if is_slow(f) == combined], define, 20)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("setp.lt.s32 d0|d1, s0, s1", [[1, 1, 0, 0], [0, 0, 1, 1]]),
        ("setp.lt.and.s32 d0|d1, s0, s1, s2", [[0, 1, 0, 0], [0, 0, 0, 1]]),
        ("setp.lt.or.s32 d0|d1, s0, s1, !s2", [[1, 1, 1, 0], [1, 0, 1, 1]]),
        ("mov.pred d0, s2; setp.lt.xor.s32 d0|d1, s0, s1, d0", [[1, 0, 0, 1], [0, 1, 1, 0]]),
        ("mov.pred d0, s2; setp.lt.s32 _|d1, s0, s1", [[0, 1, 0, 1], [0, 0, 1, 1]]),
        ("setp.lt.f16x2 d0|d1, s0, s1", [[1, 0, 1, 0], [1, 1, 0, 0]]),
        ("setp.lt.and.bf16x2 d0|d1, s0, s1, !s2", [[1, 0, 1, 0], [1, 0, 0, 0]]),
    ],
)
def test_a_pair_of_predicates(body, expected):
    values = [[0x1000_1000, 0x1000_3000, 0x3000_1000, 0x3000_3000], [0x2000_2000] * 4, [0, 1, 0, 1]]
    assert execute(body, ["pred"] * 2, ["b32", "b32", "pred"], values).tolist() == expected


@pytest.mark.parametrize("opcode", ["selp", "slct"])
def test_selection_copies_bits(opcode):
    def define(form):
        bits = f"b{width(form.types[0])}"
        if opcode == "selp":
            return bits, [bits, bits, "pred"], lambda a, b, c: a if c else b
        name = form.types[1]
        return bits, [bits, bits, name], lambda a, b, c: a if flush(c, name, form.flags) >= 0 else b

    check(forms(comparisons.SYNTAX, opcode), define)
