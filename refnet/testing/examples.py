"""The examples in the specs: what `refnet parity` and the generic tests go through."""

from dataclasses import replace

from refnet.testing.operators import all_specs
from refnet.testing.spec import Example


def examples(tiny: bool = False) -> list[Example]:
    """With `tiny`, only small inputs, and no layer that takes hundreds of launches."""
    rows, cols = (3, 12) if tiny else (37, 300)
    return [
        replace(example, name=spec.name)
        for spec in all_specs().values()
        if not (tiny and spec.many_launches)
        for example in spec.examples(rows, cols)
    ]
