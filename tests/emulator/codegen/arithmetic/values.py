"""PTX's types in plain Python: ints, floats and exact fractions, with nothing from NumPy."""

import math
import random
from fractions import Fraction
from functools import cache

# The bits of the exponent and of the fraction.
FLOATS = {
    "f64": (11, 52),
    "f32": (8, 23),
    "tf32": (8, 10),
    "f16": (5, 10),
    "bf16": (8, 7),
    "e5m2": (5, 2),
    "e4m3": (4, 3),
}


def element(name):
    return name.removesuffix("x2")


@cache
def width(name):
    if name.endswith("x2"):
        return 2 * width(element(name))
    return {"pred": 1, "tf32": 32, "bf16": 16, "e5m2": 8, "e4m3": 8}.get(name) or int(name[1:])


def bounds(name):
    """Of an integer type."""
    low = -(2 ** (width(name) - 1)) if name[0] == "s" else 0
    return low, low + 2 ** width(name) - 1


def clamp(value, name):
    low, high = bounds(name)
    return min(max(value, low), high)


def smallest_normal(name):
    return 2.0 ** (2 - 2 ** (FLOATS[name][0] - 1))


def largest(name):
    exponent_bits, fraction_bits = FLOATS[name]
    if name == "e4m3":  # it has no infinity, and uses its top exponent for numbers
        return 448.0
    return (2 - 2.0**-fraction_bits) * 2.0 ** (2 ** (exponent_bits - 1) - 1)


@cache
def decode(bits, name):
    """The value of a register. That of a packed type is a pair, the lower element first."""
    if name.endswith("x2"):
        upper, lower = divmod(bits, 2 ** width(element(name)))
        return decode(lower, element(name)), decode(upper, element(name))
    if name not in FLOATS:
        low, _ = bounds(name)
        return (bits - low) % 2 ** width(name) + low
    exponent_bits, fraction_bits = FLOATS["f32" if name == "tf32" else name]
    rest, fraction = divmod(bits, 2**fraction_bits)
    negative, exponent = divmod(rest, 2**exponent_bits)
    if exponent == 2**exponent_bits - 1 and (name != "e4m3" or fraction == 7):
        return math.copysign(math.nan if fraction else math.inf, -1 if negative else 1)
    significand = (exponent > 0) + fraction / 2**fraction_bits
    magnitude = math.ldexp(significand * smallest_normal(name), max(exponent - 1, 0))
    return -magnitude if negative else magnitude


@cache
def _round_magnitude(x, name, how):
    exponent = x.numerator.bit_length() - x.denominator.bit_length()
    exponent -= x < Fraction(2) ** exponent
    spacing = max(Fraction(2) ** exponent, Fraction(smallest_normal(name))) / 2 ** FLOATS[name][1]
    rounded = how(x / spacing) * spacing
    if rounded > largest(name):
        return largest(name) if how is math.floor else math.inf
    return float(rounded)


def _half_up(x):
    return math.floor(x + Fraction(1, 2))


def round_to(x, name, flags=()):
    """Round an exact number as IEEE 754 says, in the mode that one of the flags names."""
    if x == 0 or (isinstance(x, float) and not math.isfinite(x)):
        return float(x)
    down, up = (math.floor, math.ceil) if x > 0 else (math.ceil, math.floor)
    modes = {"rz": math.floor, "rm": down, "rp": up, "rna": _half_up}
    how = next((modes[flag] for flag in flags if flag in modes), round)
    return _round_magnitude(abs(Fraction(x)), name, how) * (1 if x > 0 else -1)


def flush(x, name, flags):
    return math.copysign(0, x) if "ftz" in flags and abs(x) < smallest_normal(name) else x


def finish(x, name, flags):
    """What .ftz, .sat and .relu do to a result."""
    x = flush(x, name, flags)
    if "sat" in flags:
        return min(x, 1.0) if x > 0 else 0.0
    return 0.0 if "relu" in flags and x <= 0 else x


def edge_cases(name):
    """The bits of some values at which mistakes are likely."""
    if name.endswith("x2"):
        cases = edge_cases(element(name))
        return [
            a << width(element(name)) | b for a, b in zip(cases, cases[3:] + cases, strict=False)
        ]
    top = 2 ** (width(name) - 1)
    if name not in FLOATS:
        cases = (0, 1, 2, 7, 31, 32, 33, 64, 256, top - 1, top, -1, -7)
        return list(dict.fromkeys(case % (2 * top) for case in cases))
    normal = 2 ** FLOATS[name][1]
    one, infinity = top // 2 - normal, top - normal
    magnitudes = (0, 1, normal, one, infinity - 1, infinity)
    return [*magnitudes, *(top + m for m in magnitudes), infinity + 1, 2 * top - 1]


def random_case(name, rng: random.Random):
    """Random bits, often of a modest size, and often with the last ones cleared to make a tie."""
    if name.endswith("x2"):
        half = element(name)
        return random_case(half, rng) << width(half) | random_case(half, rng)
    bits = rng.getrandbits(width(name))
    if name not in FLOATS:
        return bits >> rng.choice([0, rng.randrange(width(name)), max(width(name) - 5, 0)])
    exponent_bits, fraction_bits = FLOATS[name]
    bias, fraction = 2 ** (exponent_bits - 1) - 1, bits % 2**fraction_bits
    exponent = bias + rng.choice(
        [rng.randint(-2, 2), rng.randint(-26, 64), -bias, rng.randint(-bias, bias)]
    )
    fraction &= -1 << rng.choice([0, rng.randrange(fraction_bits)])
    sign_and_exponent = rng.getrandbits(1) << exponent_bits | exponent % 2**exponent_bits
    return sign_and_exponent << fraction_bits | fraction
