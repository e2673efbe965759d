import pytest

from refnet.testing import oracle
from tests.testing.shared import cases_of, remembered_reference


@pytest.fixture
def shared_cases(monkeypatch):
    """`list_cases`, remembering the cases and their references: many candidates share them."""
    monkeypatch.setattr(oracle, "expected_of_case", remembered_reference)
    return lambda layer, options, seed=0, max_width=None: cases_of(
        layer, "float32", tuple(options.items()), seed, max_width
    )


@pytest.fixture(autouse=True, scope="module")
def _forget_cases_after_each_file():
    """Those of all the files would take many gigabytes."""
    yield
    cases_of.cache_clear()
    remembered_reference.cache_clear()
