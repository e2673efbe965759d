"""The mathematical functions that take libdevice's place, against mpmath and Python's own."""

import math

import mpmath
import numpy as np
import pytest
from numba import cuda
from numba.cuda import libdevice, libdevicefuncs

from refnet.emulator import emulate, profile
from tests.helpers import assert_close

pytestmark = pytest.mark.base


def apply(functions, *sources, dtype=np.float64):
    """A row of results for each function, all from one kernel."""
    arguments = ", ".join(f"sources[{k}][i]" for k in range(len(sources)))
    lines = [f"out[{k}, i] = {function.format(arguments)}" for k, function in enumerate(functions)]
    module = {"cuda": cuda, "math": math, "np": np, "libdevice": libdevice, "__name__": __name__}
    exec("\n    ".join(["def kernel(sources, out):", "i = cuda.grid(1)", *lines]), module)
    out = np.zeros((len(functions), len(sources[0])), dtype)
    emulate(cuda.jit(module["kernel"]))[1, len(sources[0])](sources, out)
    return out


# Each function, and its values at -inf and +inf.
LIMITS = {
    "exp": (0, math.inf),
    "expm1": (-1, math.inf),
    "log": (math.nan, math.inf),
    "log1p": (math.nan, math.inf),
    "sqrt": (math.nan, math.inf),
    "tanh": (-1, 1),
    "erf": (-1, 1),
    "erfc": (2, 0),
    "sin": (math.nan, math.nan),
    "cos": (math.nan, math.nan),
    "asinh": (-math.inf, math.inf),
    "floor": (-math.inf, math.inf),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_is_within_two_units_in_the_last_place(dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    sizes = np.r_[tiny, 1000 * tiny, np.geomspace(1e-20, 0.1, 9), np.geomspace(0.2, 740, 40), 1e15]
    x = np.r_[sizes, -sizes, 0, -1, -np.inf, np.inf, np.nan].astype(dtype)
    results = apply([f"math.{name}({{}})" for name in LIMITS], x, dtype=dtype)

    for (name, limits), got in zip(LIMITS.items(), results, strict=True):
        with mpmath.workdps(40), np.errstate(over="ignore", invalid="ignore"):
            exact = [getattr(mpmath, name)(value) for value in x[:-3].tolist()]
            real = [math.nan if value.imag else float(value) for value in exact]
            expected = np.array([*real, *limits, math.nan]).astype(dtype)
            is_close = np.abs(got - expected) <= 2 * np.abs(np.spacing(expected))
        np.testing.assert_array_equal(got[~is_close], expected[~is_close], err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_exact_functions_of_one_number(dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    x = np.array([0, -0.0, tiny, -3 * tiny, 0.5, -2.5, 3.5, 1e10, np.inf, -np.inf, np.nan], dtype)
    calls = ["math.isnan({})", "math.isinf({})", "math.isfinite({})", "math.copysign(1.0, {})"]
    calls += ["math.frexp({})[0]", "math.frexp({})[1]", "math.modf({})[0]", "math.modf({})[1]"]
    calls += ["math.ldexp({}, 3)", "math.fabs({})"]
    expected = [
        [eval(call.format("v"), {"math": math, "v": v}) for v in x.tolist()] for call in calls
    ]
    np.testing.assert_array_equal(apply(calls, x), expected)


def test_remainders_are_exact(rng):
    x = np.r_[1e18, 5, 7, -5, 1e308, 3, rng.normal(size=26) * 1e6]
    y = np.r_[3.3, 2, 2, 2, 1.5e308, np.inf, rng.normal(size=26)]
    calls = ["math.fmod({})", "math.remainder({})", "sources[0][i] % sources[1][i]"]
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    expected = [[f(*pair) for pair in pairs] for f in (math.fmod, math.remainder, float.__mod__)]
    np.testing.assert_array_equal(apply(calls, x, y), expected)


def test_functions_that_only_libdevice_has():
    x = np.array([0.25, 2.5, -2.5, 1e9 + 0.25])
    half = math.sqrt(0.5)
    expected = {
        "sinpi({})": [half, 1, -1, half],
        "sincospi({})[1]": [half, 0, 0, half],
        "round({})": [0, 3, -3, 1e9],
        "rint({})": [0, 2, -2, 1e9],
        "double2int_ru({})": [1, 3, -2, 1e9 + 1],
        "ilogb({})": [-2, 1, 1, 29],
        "remquo({}, 0.5)[1]": [0, 5, -5, 0],
        "rsqrt(abs({}))": np.abs(x) ** -0.5,
        "normcdf({})": [float(mpmath.ncdf(value)) for value in x],
        "dadd_ru({}, 1e-300)": np.nextafter(x, np.inf),
        "hiloint2double(libdevice.double2hiint({0}), libdevice.double2loint({0}))": x,
    }
    assert_close(apply([f"libdevice.{call}" for call in expected], x), [*expected.values()], 1e-15)


@pytest.mark.thorough
def test_every_function_of_libdevice_runs():
    """At 1 or 1.0 only a few have no finite value."""
    calls = {}
    for symbol, (_, parameters) in libdevicefuncs.functions.items():
        name = symbol.removeprefix("__nv_")
        ones = ", ".join(f"np.{p.ty}(1)" for p in parameters if not p.is_ptr)
        first = "[0]" * any(p.is_ptr for p in parameters)
        calls[name] = f"libdevice.{name}({ones}){first}"
    (results,) = apply(list(calls.values()), np.ones(1)).T
    infinite = {name for name, value in zip(calls, results, strict=True) if not np.isfinite(value)}
    assert infinite == {name + f for name in ("atanh", "erfinv", "normcdfinv") for f in ("", "f")}


@pytest.mark.parametrize(("dtype", "flops"), [("float32", 20), ("float64", 40)])
def test_a_polynomial_counts_as_a_fixed_number_of_flops(dtype, flops):
    with profile() as p:
        apply(["math.exp({})", "math.floor({})", "math.isnan({})"], np.ones(3, dtype))
    assert p.flops == 3 * flops
