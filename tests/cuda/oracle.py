"""A built-in layer's kernels as a candidate for the oracle."""

from refnet.testing import check_implementation, list_cases
from tests.helpers import run


def check_plain_kernels(name, dtype, options=None, **choices):
    """The oracle's report. Each case has a layer of its own, with that case's sizes and options."""
    current = {}

    def cases():
        for case in list_cases(name, dtype, options, **choices):
            layer = case.build().astype(dtype).on("cuda", kernels="plain")
            current.update(case=case, layer=layer)
            yield case

    def inputs_of(arguments):
        return arguments[: len(current["case"].inputs)]

    def mode(seed):
        return current["case"].mode if seed is None else {"train": True, "seed": seed}

    def forward(*arguments, seed=None):
        return current["layer"](*inputs_of(arguments), **mode(seed))

    def backward(dy, *arguments, seed=None):
        inputs = inputs_of(arguments)
        _, dinputs, grads = run(current["layer"], *inputs, dy=dy, **mode(seed))
        dinputs += [None] * (len(inputs) - len(dinputs))
        return (*dinputs, *grads.values())

    return check_implementation(name, forward, backward, dtype, cases=cases())
