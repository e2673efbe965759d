import tomllib
from importlib import metadata
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from refnet.compiler import availability
from tests.helpers import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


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
@pytest.mark.parametrize(
    ("package", "works", "too_new"), [("numpy", "2.4.6", "2.5.0"), ("numba", "0.68.1", "0.69.0")]
)
def test_an_extra_caps_what_numba_cuda_does_not(extra, package, works, too_new):
    assert list(required_by(extra)[package].specifier.filter([works, too_new])) == [works]
