import tomllib
from importlib import metadata
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from refnet.compiler import availability
from tests.helpers import ROOT, python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


@pytest.mark.parametrize(
    ("platform", "minor", "advice"),
    [
        ("linux", 11, "pip install"),
        ("win32", 14, "pip install"),
        ("linux", 15, "need Python 3.11 to 3.14"),
        ("darwin", 12, "Use Linux or Windows"),
    ],
)
def test_an_extra_is_advised_only_where_it_brings_the_compiler(
    platform, minor, advice, monkeypatch
):
    system = SimpleNamespace(platform=platform, version_info=(3, minor, 0))
    monkeypatch.setattr(availability, "sys", system)
    assert advice in availability.how_to_install()

    environment = {"sys_platform": platform, "python_version": f"3.{minor}"}
    for line in EXTRAS["cu13"] + EXTRAS["cu12"]:
        assert Requirement(line).marker.evaluate(environment) == (advice == "pip install")


def required_by(extra):
    return {requirement.name: requirement for requirement in map(Requirement, EXTRAS[extra])}


@pytest.mark.parametrize(("extra", "too_old"), [("cu13", "13.0.3"), ("cu12", "12.9.7")])
def test_an_extra_upgrades_bindings_that_cuda_core_would_refuse(extra, too_old):
    """Colab has had both of these versions. cuda-core's own metadata says what its extras bring."""
    pytest.importorskip("cuda.core")
    core = required_by(extra)["cuda-core"]
    assert "1.2.2" not in core.specifier  # It lacks those extras, and pip would only warn.
    (name,) = core.extras
    (bindings,) = (
        requirement
        for requirement in map(Requirement, metadata.requires("cuda-core"))
        if requirement.name == "cuda-bindings" and requirement.marker.evaluate({"extra": name})
    )
    assert too_old not in bindings.specifier
    assert f"{extra.removeprefix('cu')}.99" in bindings.specifier


@pytest.mark.parametrize("extra", ["cu13", "cu12"])
def test_an_extra_caps_numpy_which_numba_cuda_does_not(extra):
    assert list(required_by(extra)["numpy"].specifier.filter(["2.4.6", "2.5.0"])) == ["2.4.6"]


def test_numba_is_held_to_the_versions_whose_built_in_target_works():
    (numba,) = (r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "numba")
    versions = ["0.61.2", "0.62.0", "0.68.1", "0.69.0"]
    assert list(numba.specifier.filter(versions)) == ["0.62.0", "0.68.1"]


WITHOUT = """
from cuda import pathfinder

def load(name, original=pathfinder.load_nvidia_dynamic_lib):
    if name in {missing}:
        raise pathfinder.DynamicLibNotFoundError(name)
    return original(name)

pathfinder.load_nvidia_dynamic_lib = load
"""
WITH_A_CUDA_DRIVER = """
from numba.cuda.cudadrv import driver, nvvm

driver.driver.initialization_error = None
nvvm.is_available = lambda: False
"""
SOME_MATH = """
import math, numpy as np, refnet.emulator
from numba import cuda

@cuda.jit("void(float64[:])")
def kernel(x):
    x[0] = max(math.exp(x[0]), 1)

x = np.ones(1)
with refnet.emulator.profile() as p:
    refnet.emulator.emulate(kernel)[1, 1](x)
print(refnet.cuda.executor(), *p.compilers, round(x[0], 6))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    "prelude",
    [
        pytest.param(
            WITHOUT.format(missing=["nvvm", "nvrtc"]),
            marks=pytest.mark.nvidia,
            id="numba-cuda without NVVM",
        ),
        pytest.param(WITH_A_CUDA_DRIVER, marks=pytest.mark.base, id="a driver and no compiler"),
    ],
)
def test_with_a_part_of_nvidias_software_llvm_compiles_for_the_emulator(prelude):
    done = python("-c", prelude + SOME_MATH)
    assert done.stdout == "emulator LLVM 2.718282\n", done.stderr


@pytest.mark.nvidia
def test_a_numba_cuda_that_cannot_be_imported_is_named():
    script = WITHOUT.format(missing=["nvvm", "cudart"]) + "import refnet; refnet.cuda.executor()"
    assert "pip uninstall numba-cuda" in python("-c", script).stderr
