from collections.abc import Iterator

from refnet.testing.operators.shared.rows import wide_enough
from refnet.testing.operators.shared.sequences import equal_unless_wanted, projected_attention
from refnet.testing.spec import Docs, Example, Spec


def examples(rows: int, cols: int) -> Iterator[Example]:
    options = {"features": 4, "heads": 3, "causal": True}
    yield Example("causal", [(2, 3, 4), (2, 5, 4), (2, 5, 4)], options)


INPUTS = projected_attention("features")._replace(
    rules=lambda request: wide_enough(request) | equal_unless_wanted(request)
)

SPEC = Spec(
    name="interpretable_attention",
    docs=Docs(pytorch="`tft-torch`'s"),
    parameter_count=lambda options: 2 * (options.heads + 1) * options.features * options.features,
    inputs=INPUTS,
    examples=examples,
    many_launches=True,
    benchmark=None,
)
