"""refnet/cpu and refnet/cuda are there to be read side by side."""

import inspect

import pytest

from refnet.layers.backends import CPU, functions_of
from refnet.testing.examples import examples
from tests.helpers import ROOT, run


def test_the_same_files():
    cpu, cuda = (
        {p.stem for p in (ROOT / "refnet" / side).glob("[a-z]*")} for side in ("cpu", "cuda")
    )
    assert cpu == cuda


def test_the_same_functions_arguments_and_formulas():
    def outline(backend):
        return {
            name: (
                function.__module__.rpartition(".")[2],
                [(p.name, p.default) for p in inspect.signature(function).parameters.values()],
                function.__doc__,
            )
            for name, function in functions_of(backend).items()
        }

    assert outline("cpu") == outline("cuda")


@pytest.mark.parametrize(
    "example", examples(tiny=True), ids=lambda example: f"{example.name}-{example.note}"
)
def test_a_cuda_layer_runs_kernels_and_never_numpy(example, launches, monkeypatch):
    layer, inputs = example.build("float32")
    layer = layer.on("cuda")
    for name in functions_of("cpu"):
        monkeypatch.setattr(CPU, name, None)
    run(layer, *inputs, train=True)
    assert len(launches) >= 2
    assert all(kernel.py_func.__module__.startswith("refnet.cuda.") for kernel, _, _ in launches)
