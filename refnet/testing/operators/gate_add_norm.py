from refnet.testing.operators.shared.rows import COMPOSITE
from refnet.testing.spec import Docs, Example, Spec

SPEC = Spec(
    name="gate_add_norm",
    docs=Docs(pytorch="`tft-torch`'s"),
    parameter_count=lambda options: 2 * options.features * options.features,
    inputs=COMPOSITE._replace(shapes="... width, ... width: constant"),
    examples=lambda rows, cols: [
        Example("", [(2, rows, 5), (2, rows, 5)], {"features": 5, "dropout": 0.25})
    ],
    benchmark=None,
)
