from refnet.layers.gelu import GELU
from refnet.testing.conventions import NAN_SKIPPED, TAILS
from refnet.testing.known_bugs import other_options
from refnet.testing.operators.shared.rows import ACTIVATION
from refnet.testing.spec import Docs, Example, OnnxNode, Peers, Spec

SPEC = Spec(
    name="gelu",
    docs=Docs(pytorch="`F.gelu`", flops="4 an element; 8 for `tanh`", remark=', or `"tanh"`'),
    inputs=ACTIVATION,
    conventions=[TAILS, NAN_SKIPPED],
    known_bugs=[*other_options("approximate", "tanh", "none")],
    examples=lambda rows, cols: [
        Example(form, [(2, rows, 5)], {"approximate": form}) for form in ("none", "tanh")
    ],
    peers=Peers(
        torch=lambda torch, layer, params, x: torch.nn.functional.gelu(
            x, approximate=layer.approximate
        ),
        to_onnx=lambda layer: OnnxNode("Gelu", {"approximate": layer.approximate}),
        from_onnx={
            "Gelu": lambda device, x, approximate=b"none": GELU(approximate.decode()).on(device)(x)
        },
    ),
)
