"""The specs themselves. What the tools make of them is tested with each tool."""

import pytest

import refnet
from refnet.benchmark.workloads import workload
from refnet.testing import list_cases
from refnet.testing.operators import all_specs, spec_of_class
from refnet.testing.options import check_options_fit, with_placeholders
from tests.helpers import python


def test_every_built_in_layer_has_a_spec_with_an_example():
    built_in = {name for name, cls in refnet.LAYERS.items() if cls.__module__.startswith("refnet.")}
    assert {name for name, spec in all_specs().items() if list(spec.examples(3, 12))} == built_in


@pytest.mark.parametrize("name", all_specs())
def test_a_specs_parameter_count_is_within_a_factor_of_2(name):
    options = with_placeholders(name, {}, size=16)
    count = sum(param.size for param in refnet.create(name, **options).params.values())
    check_options_fit(name, options, limit=2 * count)
    if count:
        with pytest.raises(ValueError, match="its parameters would have"):
            check_options_fit(name, options, limit=count // 2)


def test_a_users_subclass_inherits_a_spec_but_gets_generic_cases(monkeypatch):
    class MyLoss(refnet.QuantileLoss):
        pass

    class MySoftmax(refnet.Softmax):
        pass

    monkeypatch.setitem(refnet.LAYERS, "my_loss", MyLoss)
    monkeypatch.setitem(refnet.LAYERS, "my_softmax", MySoftmax)
    assert [x.shape for x in workload("my_loss", (4, 3), "float32", {}).inputs] == [(4, 3), (4,)]
    assert [convention.name for convention in spec_of_class(MySoftmax).conventions] == [
        "masked row"
    ]
    kinds = {case.kind for case in list_cases("my_softmax", max_width=3, skip="many-rows")}
    assert "tails" in kinds
    assert "masked" not in kinds


def test_reading_the_specs_imports_no_optional_library():
    script = """
import sys
from refnet.testing.operators import all_specs
print(len(all_specs()) > 20, sorted({"torch", "onnx", "refnet.benchmark"} & set(sys.modules)))
"""
    done = python("-c", script)
    assert done.stdout.strip() == "True []", done.stderr
