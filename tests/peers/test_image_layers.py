"""Pooling's edge cases and batch norm's state, against PyTorch."""

from itertools import product

import numpy as np
import pytest

import refnet
from refnet.testing import check_implementation
from refnet.testing.operators import all_specs
from tests.helpers import assert_close, run

POOLS = [("max_pool2d", {}), ("avg_pool2d", {}), ("avg_pool2d", {"count_include_pad": False})]


@pytest.mark.parametrize(("name", "options"), POOLS, ids=str)
@pytest.mark.thorough(device=["cpu"])
def test_every_small_window_with_ties_nan_and_infinities(torch, name, options, device, rng):
    values = [-1, 0, 1, -np.inf, np.nan] if name == "max_pool2d" else [-1.0, 0, 1, 2, 3]
    settings = list(product((1, 2, 3, 4), (1, 2, 3, 5), (0, 1, 2), (False, True), (1, 2, 5, 6)))
    for size, stride, padding, ceil_mode, width in settings[:: 1 if device == "cpu" else 7]:
        if 2 * padding > size:
            continue
        layer = refnet.create(
            name, kernel_size=size, stride=stride, padding=padding, ceil_mode=ceil_mode, **options
        ).on(device)
        x = rng.choice(values, (2, 2, width + 1, width), p=[0.2, 0.15, 0.15, 0.4, 0.1])
        tensor = torch.tensor(x, requires_grad=True)
        try:
            expected = all_specs()[name].peers.torch(torch, layer, {}, tensor)
        except RuntimeError:
            with pytest.raises(ValueError, match="images of at least"):
                layer(x)
            continue
        dy = rng.normal(size=expected.shape)
        expected.backward(torch.tensor(dy))
        y, (dx,), _ = run(layer, x, dy=dy)
        for got, wanted in ((y, expected.detach()), (dx, tensor.grad)):
            np.testing.assert_allclose(got, wanted, atol=1e-14, err_msg=f"{layer} on {x.shape}")


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("windows", [(3, 2, 1, True), ((7, 5), 1, (0, 2), False)], ids=str)
@pytest.mark.thorough
def test_the_oracle_passes_pytorchs_pooling(torch, name, windows):
    options = dict(zip(("kernel_size", "stride", "padding", "ceil_mode"), windows, strict=True))
    layer = refnet.create(name, **options)

    def forward(x):
        return all_specs()[name].peers.torch(torch, layer, {}, x)

    keywords = {"framework": "torch", "strict": True, "skip": ["sizes", "many-rows"]}
    check_implementation(name, forward, options=options, **keywords).assert_ok()


def test_batch_norm_through_training_a_file_and_inference(torch, device, rng, tmp_path):
    from safetensors.torch import load_file, save_file

    theirs = torch.nn.BatchNorm2d(3, momentum=0.3)
    trained, loaded = (refnet.BatchNorm2d(3, momentum=0.3).on(device) for _ in range(2))
    *batches, x = rng.normal(5, 2, (4, 2, 3, 3, 3)).astype(np.float32)
    for batch in batches:
        theirs(torch.tensor(batch))
        trained(batch, train=True)
    expected = theirs.eval()(torch.tensor(x)).detach().numpy()

    save_file(theirs.state_dict(), tmp_path / "theirs")  # with num_batches_tracked, an integer
    loaded.load(tmp_path / "theirs")
    trained.save(tmp_path / "ours")
    theirs.load_state_dict(load_file(tmp_path / "ours"))
    for y in (trained(x), loaded(x), theirs(torch.tensor(x)).detach()):
        assert_close(y, expected, atol=1e-6)
    loaded.load_params(theirs.state_dict())
