import numpy as np

from refnet.testing.numerics.precision import is_float
from tests.helpers import assert_close, parts_of, run


def assert_agrees(torch, layer, inputs, function, **options):
    """Outputs and all gradients. `function` takes a dict of parameters, then the inputs."""
    params = {
        name: torch.tensor(np.asarray(p), requires_grad=True) for name, p in layer.params.items()
    }
    tensors = [torch.tensor(x, requires_grad=is_float(x)) for x in inputs]
    expected, rng = parts_of(function(params, *tensors)), np.random.default_rng(1)
    dy = tuple(rng.normal(size=part.shape) for part in expected)
    torch.autograd.backward(expected, list(map(torch.tensor, dy)))

    y, dinputs, grads = run(layer, *inputs, dy=dy if len(dy) > 1 else dy[0], **options)
    pairs = [(got, wanted.detach()) for got, wanted in zip(parts_of(y), expected, strict=True)]
    pairs += [(dx, x.grad) for dx, x in zip(dinputs, tensors, strict=True) if dx is not None]
    pairs += [(grads[name], param.grad) for name, param in params.items()]
    for got, wanted in pairs:
        assert_close(got, wanted.numpy(), rtol=1e-11, atol=1e-13 * wanted.abs().max().item())
