"""ONNX's own test cases for the operators that our layers cover, at ONNX's own tolerances."""

import importlib
import pkgutil
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from onnx.backend.test.case import node as onnx_nodes
from onnx.helper import get_attribute_value

from refnet.testing.operators import all_specs
from refnet.testing.operators.attention import OTHER_ATTENTION
from refnet.testing.operators.shared.pooling import OTHER_POOLING
from refnet.testing.spec import UnsupportedNode

OPERATORS = {
    name: run for spec in all_specs().values() for name, run in spec.peers.from_onnx.items()
}


@pytest.fixture(scope="module")
def onnx_cases():
    # ONNX builds the cases of an operator when it imports that operator's file, and importing them
    # all takes many seconds.
    wanted = {operator.lower() for operator in OPERATORS}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some of ONNX's cases overflow on purpose
        for file in pkgutil.iter_modules(onnx_nodes.__path__):
            if file.name.replace("_", "") in wanted:
                importlib.import_module(f"{onnx_nodes.__name__}.{file.name}")
    with mock.patch.object(onnx_nodes, "import_recursive"):
        found = onnx_nodes.collect_testcases(None)
    single = [case for case in found if len(case.model.graph.node) == 1]
    return [case for case in single if case.model.graph.node[0].op_type in OPERATORS]


@pytest.mark.thorough(device=["cpu"])
def test_node_cases(onnx_cases, device):
    passed, left_out = Counter(), Counter()
    for case in onnx_cases:
        (node,) = case.model.graph.node
        attributes = {item.name: get_attribute_value(item) for item in node.attribute}
        inputs, (expected, *_) = case.data_sets[0]
        try:
            got = np.asarray(OPERATORS[node.op_type](device, *inputs, **attributes))
        except UnsupportedNode as reason:
            left_out[str(reason)] += 1
            continue
        np.testing.assert_allclose(
            got, expected, case.rtol, case.atol, err_msg=case.name, strict=True
        )
        passed[node.op_type] += 1

    print(f"{passed.total()} of {len(onnx_cases)} cases map: {passed}; left out: {left_out}")
    assert passed.keys() == OPERATORS.keys()
    # Many of Attention's cases are of options that refnet does not have.
    assert passed["Attention"] >= 45
    # Many of pooling's are in three dimensions, or dilated.
    assert passed["MaxPool"] >= 13
    assert passed["AveragePool"] >= 11
    others = left_out.total() - left_out[OTHER_ATTENTION] - left_out[OTHER_POOLING]
    assert others < 0.1 * len(onnx_cases)
