import importlib
import os

import pytest


def peer(name):
    """Skips where the peers extra is not installed, except in CI, which must have it."""
    if os.environ.get("REFNET_REQUIRE_PEERS"):
        return importlib.import_module(name)
    return pytest.importorskip(name)


@pytest.fixture
def torch():
    return peer("torch")


@pytest.fixture
def tft():
    return peer("tft_torch.tft")
