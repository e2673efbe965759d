"""Examples of every built-in layer, with inputs: what `refnet parity` and the tests go through."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refnet.layers.base import Layer
from refnet.layers.checks import Shape
from refnet.layers.reduction import OPS
from refnet.layers.registry import create


@dataclass(frozen=True)
class Labels:
    """An input of class indices, where a plain shape stands for normal random numbers."""

    shape: Shape
    classes: int


@dataclass(frozen=True)
class Example:
    name: str  # in the registry
    note: str
    options: dict[str, Any]
    inputs: tuple[Shape | Labels, ...]

    def build(self, dtype: DTypeLike) -> tuple[Layer, tuple[np.ndarray, ...]]:
        """The layer and its inputs, the same each time."""
        rng = np.random.default_rng(0)
        layer = create(self.name, **self.options).astype(dtype)
        # Biases start at 0 and scales at 1, and either would hide a kernel that leaves them out.
        layer.load_params({name: rng.normal(0, 0.5, p.shape) for name, p in layer.params.items()})
        inputs = tuple(
            rng.integers(0, spec.classes, spec.shape)
            if isinstance(spec, Labels)
            else rng.normal(0, 2, spec).astype(dtype)
            for spec in self.inputs
        )
        return layer, inputs


def examples(tiny: bool = False) -> list[Example]:
    """With `tiny`, the layers and sizes that the simulator can manage."""
    return list(_examples(3, 12)) if tiny else [*_examples(37, 300), *_large_composites()]


def _examples(rows: int, cols: int) -> Iterator[Example]:
    def example(name: str, note: str, *inputs: Shape | Labels, **options: Any) -> Example:
        return Example(name, note, options, inputs)

    matrix, cube = (rows, cols), (2, rows, 5)
    for name in ("softmax", "log_softmax"):
        yield example(name, "last axis", matrix)
        yield example(name, "middle axis", cube, axis=1)

    loss = partial(example, "softmax_cross_entropy")
    yield loss("labels", matrix, Labels((rows,), cols))
    yield loss("dense target", matrix, matrix, normalization="batch_size")
    yield loss(
        "all options",
        cube,
        Labels((2, 5), 3),
        axis=1,
        ignore_label=1,
        loss_weight=0.5,
        class_weight=np.linspace(0.5, 2, rows),
        label_smoothing=0.1,
    )

    for op in OPS:
        yield example("reduction", op, matrix, op=op, axis=1, coeff=-1.5)
    yield example("reduction", "middle axis", cube, op="max", axis=1, end_axis=1)

    yield example("linear", "matrix", matrix, in_features=cols, out_features=rows + 2)
    yield example(
        "linear", "flattening", cube, in_features=5 * rows, out_features=4, axis=1, bias=False
    )
    yield example("layer_norm", "affine", matrix, normalized_shape=cols)
    yield example("layer_norm", "two axes", cube, normalized_shape=(rows, 5), affine=False)
    yield example("rms_norm", "", matrix, normalized_shape=cols)
    for name in ("relu", "sigmoid", "tanh", "silu"):
        yield example(name, "", cube)
    for approximate in ("none", "tanh"):
        yield example("gelu", approximate, cube, approximate=approximate)
    yield example("elu", "", cube, alpha=0.7)
    yield example("dropout", "", cube, p=0.3)
    yield example("embedding", "repeats", Labels((rows, 3), 4), num_embeddings=5, embedding_dim=6)
    yield example("quantile_loss", "", (2, rows, 3), (2, rows))

    steps = min(rows, 4)
    lstm = partial(example, "lstm", input_size=5, hidden_size=3)
    yield lstm("from zero", (rows, 1, 5))
    yield lstm("from a state", (2, steps, 5), (2, 3), (2, 3))
    yield example("attention", "", (rows, 4), (rows + 2, 4), (rows + 2, 3), scale=0.3)
    yield example(
        "attention", "causal", cube, (2, rows + 2, 5), (2, rows + 2, 6), causal=True, query_offset=2
    )

    yield example("glu", "", cube, features=5)
    yield example("grn", "plain", cube, input_dim=5, hidden_dim=7, output_dim=5, activation="relu")
    yield example(
        "grn",
        "skip, context",
        cube,
        (2, 3),
        input_dim=5,
        hidden_dim=6,
        output_dim=8,
        context_dim=3,
        dropout=0.25,
        affine=True,
    )
    yield example("gate_add_norm", "", cube, cube, features=5, dropout=0.25)


def _large_composites() -> Iterator[Example]:
    """Hundreds of launches each, at any size."""
    yield Example(
        "variable_selection",
        "context",
        {"variables": 3, "features": 4, "context_dim": 2, "dropout": 0.25},
        ((2, 5, 3, 4), (2, 2)),
    )
    yield Example(
        "interpretable_attention",
        "causal",
        {"features": 4, "heads": 3, "causal": True},
        ((2, 3, 4), (2, 5, 4), (2, 5, 4)),
    )
    yield Example(
        "tft",
        "no static",
        {"width": 8, "past_numeric": 1, "past_categorical": (3,), "future_numeric": 1, "heads": 2},
        ((2, 3, 1), Labels((2, 3, 1), 3), (2, 2, 1)),
    )
