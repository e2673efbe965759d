"""The record that describes one operation to every tool, after PyTorch's OpInfo.

Each file of `refnet/testing/operators` fills in one `Spec`. The parity and gradient checks, the
oracle, the benchmark, the profiler, the tests against other libraries and the table in the docs
read it, and none of them names a layer.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refnet.core.checks import Shape
from refnet.core.layer import Layer
from refnet.core.registry import create
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.conventions import Convention
from refnet.testing.known_bugs import KnownBug
from refnet.testing.sizes import COMPOSITE_ROWS_AND_WIDTH, SizeSpec

Options = Mapping[str, Any]  # the keywords of a layer's constructor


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
    # The side of the square matrices that `Spec.matrix_products` counts.
    matrix_side: Callable[[Shape], int] = lambda shape: shape[-1]
    # What the backward pass has to read, beside dy. These give its least memory traffic.
    backward_reads_input: Callable[[Any], bool] = lambda layer: True
    backward_reads_params: bool = True
    fused: Fused | None = None
    # The shapes to time on the "gpu" and on the "cpu", where the usual ones do not suit the layer.
    shapes: Mapping[str, Sequence[Shape]] = {}


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that the tools know about one operation. The defaults suit a layer of one input."""

    name: str  # in the registry
    docs: Docs = field(default_factory=Docs)

    # What kind of operation it is

    # Roughly how many elements the parameters have, from a namespace of the constructor's options.
    # It lets oversize options be refused before anything is allocated.
    parameter_count: Callable[[Any], float] = lambda options: 0
    # Roughly how many square matrices a forward pass multiplies its input by.
    matrix_products: int = 0
    # Whether a pass takes hundreds of launches at any size, which `tiny` examples leave out.
    many_launches: bool = False
    # Whether it drops each element with probability `layer.p`. Other libraries draw other masks,
    # so their results are judged on the mask's properties.
    draws_mask: bool = False
    # Whether the oracle, the benchmark and `torch` are of its pass with train=True. Batch norm's
    # other pass needs its buffers, which a candidate is not given.
    in_training: bool = False
    # The positions of the inputs that may be floats and yet get no gradient, such as indices.
    targets: Sequence[int] = ()

    # Parity, the gradient check and the generic tests

    # Examples of about `rows` by `cols` elements.
    examples: Callable[[int, int], Iterable[Example]] = lambda rows, cols: []

    # The oracle

    # The hard inputs. Without them the layer gets generic rows.
    cases: Callable[[CaseRequest], Iterable[CaseInputs]] | None = None
    # The sizes that the cases sweep and that a user may restrict. None leaves them to the options.
    sizes: SizeSpec | None = COMPOSITE_ROWS_AND_WIDTH
    # What a kernel may return beside the output, by name: function(layer, cache, *inputs).
    statistics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # What it may return in place of the output, by name, and the subclass that returns that.
    variants: Mapping[str, type[Layer]] = field(default_factory=dict)
    # Whether a result may be wider than the compute type, as well as wider than the inputs.
    any_wider_result: bool = False
    # Options that the constructor cannot do without, though its signature has defaults for them.
    # A function is given the user's options, and returns some that suit those.
    placeholder_options: Options | Callable[[Options], Options] = field(default_factory=dict)
    # The points on which a correct implementation may differ from refnet.
    conventions: Sequence[Convention] = ()
    # Whether the layer only multiplies and adds, so that small integers give an exact result.
    exact_on_integers: Callable[[Any], bool] = lambda layer: False
    # Bugs that people often write, each with a test of whether it explains a candidate's results.
    known_bugs: Sequence[KnownBug] = ()

    # An optimiser's step or gradient clipping, which only the oracle knows

    # The class that computes it, in place of one from the registry. It has no backward pass.
    formula: type[Layer] | None = None
    # What a candidate returns unless the user says otherwise, from the user's options.
    default_outputs: Callable[[Options], tuple[str, ...]] = lambda options: ()
    # function(*arguments) gives those that a candidate may update in place, by their output's name.
    in_place: Callable[..., Mapping[str, Any]] = lambda *arguments: {}
    # The positions of the inputs that a candidate gets as Python's integers.
    counters: Sequence[int] = ()

    # Other libraries

    # torch(torch, layer, params, *inputs) computes the layer on tensors. The module is an argument
    # so that only those who call this need PyTorch. The layer is there for its options alone.
    torch: Callable[..., Any] | None = None
    # scipy(layer, *inputs) computes the forward pass.
    scipy: Callable[..., np.ndarray] | None = None
    # The node that computes the benchmark's layer.
    to_onnx: Callable[[Any], OnnxNode] | None = None
    # By operator: function(device, *inputs, **attributes) computes a node's first output with the
    # layer, or raises UnsupportedNode.
    from_onnx: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    # The benchmark and the profiler. None means that one shape does not describe the inputs.

    benchmark: Benchmark | None = field(default_factory=Benchmark)

    def class_for(self, outputs: Sequence[str]) -> type[Layer] | None:
        """The class that returns these outputs, or None if the one in the registry does."""
        return next((cls for name, cls in self.variants.items() if name in outputs), self.formula)
