"""The record that describes one operation to every tool, after PyTorch's OpInfo.

Each file of `refnet/testing/operators` fills in one `Spec`, and so does each `Op`. The parity and
gradient checks, the oracle, the benchmark, the profiler, the tests against other libraries and the
table in the docs read it, and none of them names a layer.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refnet.core.checks import Shape
from refnet.core.layer import Layer
from refnet.core.registry import create
from refnet.testing.cases.request import Inputs, Options
from refnet.testing.conventions import Convention
from refnet.testing.known_bugs import KnownBug


@dataclass(frozen=True)
class Labels:
    """An input of class indices. A plain shape stands for normally distributed numbers."""

    shape: Shape
    classes: int


@dataclass(frozen=True)
class Booleans:
    """An input of which most elements are true, such as a mask."""

    shape: Shape


Input = Shape | Labels


@dataclass(frozen=True)
class Example:
    """One ordinary way to construct and call a layer."""

    note: str  # what sets it apart from the layer's other examples
    inputs: Sequence[Input | Booleans]
    options: Options = field(default_factory=dict)
    name: str = ""  # the layer's name in the registry, which `examples()` fills in

    def build(self, dtype: DTypeLike) -> tuple[Layer, tuple[np.ndarray, ...]]:
        """The layer and its inputs, the same each time."""
        rng = np.random.default_rng(0)
        layer = create(self.name, **self.options).astype(dtype)
        # Biases start at 0 and scales at 1, and either would hide a kernel that leaves them out.
        layer.load_params({name: rng.normal(0, 0.5, p.shape) for name, p in layer.params.items()})
        layer.buffers.update(
            {name: rng.uniform(1, 2, b.shape) for name, b in layer.buffers.items()}
        )

        def draw(x: Input | Booleans) -> np.ndarray:
            if isinstance(x, Labels):
                return rng.integers(0, x.classes, x.shape)
            if isinstance(x, Booleans):
                return rng.random(x.shape) < 0.7
            return rng.normal(0, 2, x).astype(dtype)

        return layer, tuple(map(draw, self.inputs))


class Docs(NamedTuple):
    """The layer's row of the table in docs/layers.md, in Markdown."""

    pytorch: str = ""
    caffe: str = ""
    flops: str = "its parts'"
    remark: str = ""  # follows the constructor, which is taken from the class


class OnnxNode(NamedTuple):
    """An ONNX node. It is fed the layer's inputs, then its parameters, then `extra_inputs`."""

    operator: str
    attributes: Mapping[str, Any] = {}
    extra_inputs: Sequence[np.ndarray] = ()


class UnsupportedNode(Exception):
    """An ONNX node uses a feature that the layer does not have. The message names the feature."""


class Fused(NamedTuple):
    """A size of the benchmark that is too large for any but a fused kernel on tensor cores."""

    variant: str
    shape: Shape
    # context(torch), within which PyTorch may use only the kernel to compare with
    torch_context: Callable[[Any], Any]


class Benchmark(NamedTuple):
    """How `refnet bench` and `refnet profile` make a layer and its inputs from one shape."""

    # The options of each entry in the benchmark's suite, by the word that labels it.
    variants: Mapping[str, Options] = {"": {}}
    # Options that follow from the shape. Any other size that the constructor needs is the last.
    options: Callable[[Shape], Options] = lambda shape: {}
    # From the layer and the shape: the inputs that have a gradient, and then those that have none.
    inputs: Callable[[Any, Shape], Sequence[Shape]] = lambda layer, shape: [shape]
    fixed_inputs: Callable[[Any, Shape], Sequence[Input]] = lambda layer, shape: []
    # For a layer of sequences: the longest sequences into which the rows of a 2-D shape are cut.
    max_steps: int | None = None
    # Roughly how many square matrices a forward pass multiplies its input by, and their side.
    matrix_products: int = 0
    matrix_side: Callable[[Shape], int] = lambda shape: shape[-1]
    # What the backward pass has to read, beside dy. These give its least memory traffic.
    backward_reads_input: Callable[[Any], bool] = lambda layer: True
    backward_reads_params: bool = True
    fused: Fused | None = None
    # The shapes to time on the "gpu" and on the "cpu", where the usual ones do not suit the layer.
    shapes: Mapping[str, Sequence[Shape]] = {}


class Peers(NamedTuple):
    """The same operation in other libraries."""

    # torch(torch, layer, params, *inputs) computes the layer on tensors. The module is an argument
    # so that only those who call this need PyTorch. The layer is there for its options alone.
    torch: Callable[..., Any] | None = None
    # scipy(layer, *inputs) computes the forward pass.
    scipy: Callable[..., np.ndarray] | None = None
    # The node that computes the benchmark's layer.
    to_onnx: Callable[[Any], OnnxNode] | None = None
    # By operator: function(device, *inputs, **attributes) computes a node's first output with the
    # layer, or raises UnsupportedNode.
    from_onnx: Mapping[str, Callable[..., Any]] = {}


class Outputs(NamedTuple):
    """What a candidate may return, if that is not just the layer's output in the inputs' dtype."""

    # What it may return beside the output, by name: function(layer, cache, *inputs).
    statistics: Mapping[str, Callable[..., Any]] = {}
    # What it may return in place of the output, by name, and the subclass that returns that.
    variants: Mapping[str, type[Layer]] = {}
    # What it returns unless the user says otherwise, from the user's options.
    default: Callable[[Options], tuple[str, ...]] = lambda options: ()
    # function(*arguments) gives those that it may update in place, by their output's name. Such an
    # update, as an optimiser's step is, has no backward pass.
    in_place: Callable[..., Mapping[str, Any]] | None = None
    dtypes: Mapping[str, np.dtype] = {}  # by name, of the results and gradients that state one
    # Whether a result may be wider than the compute type, as well as wider than the inputs.
    any_wider: bool = False
    # Whether the layer only multiplies and adds, so that small integers give an exact result.
    exact_on_integers: Callable[[Any], bool] = lambda layer: False
    # Whether any result passes where the formula makes NaN out of numbers, as x / |x| does at 0.
    nan_is_undefined: bool = False


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that the tools know about one operation."""

    name: str
    # The class that computes it, if that is not in the registry under this name.
    layer_class: type[Layer] | None = None
    # Whether it drops each element with probability `layer.p`. Other libraries draw other masks,
    # so their results are judged on the mask's properties.
    draws_mask: bool = False
    # Whether the oracle, the benchmark and the peers are of its pass with train=True. Batch norm's
    # other pass needs its buffers, which a candidate is not given.
    in_training: bool = False
    # The positions of the inputs that may be floats and yet get no gradient, such as indices.
    targets: Sequence[int] = ()

    # The constructor's options

    # Roughly how many elements the parameters have, from a namespace of the options. It lets
    # oversize options be refused before anything is allocated.
    parameter_count: Callable[[Any], float] = lambda options: 0
    # From the user's options, some that the constructor cannot do without beside those, though its
    # signature has defaults for them.
    placeholder_options: Callable[[Options], Options] = lambda options: {}
    # The options whose effect may be smaller than rounding. A check in which setting one to 0 would
    # fail no case is inconclusive.
    subtle_options: Sequence[str] = ()

    # The oracle

    inputs: Inputs
    outputs: Outputs = field(default_factory=Outputs)
    # The points on which a correct implementation may differ from refnet.
    conventions: Sequence[Convention] = ()
    # Bugs that people often write, each with a test of whether it explains a candidate's results.
    known_bugs: Sequence[KnownBug] = ()

    # The other tools

    # Examples of about `rows` by `cols` elements, for parity and the generic tests.
    examples: Callable[[int, int], Iterable[Example]] = lambda rows, cols: []
    # Whether a pass takes hundreds of launches at any size, which `tiny` examples leave out.
    many_launches: bool = False
    peers: Peers = field(default_factory=Peers)
    # None means that one shape does not describe the inputs.
    benchmark: Benchmark | None = field(default_factory=Benchmark)
    docs: Docs = field(default_factory=Docs)

    def class_for(self, outputs: Sequence[str]) -> type[Layer] | None:
        """The class that returns these outputs, or None if the one in the registry does."""
        variants = self.outputs.variants
        return next((variants[name] for name in variants if name in outputs), self.layer_class)
