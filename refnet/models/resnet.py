"""ResNet (He et al., 2016), with the names that its parts have in transformers.

A block computes relu(x + f(x)), where f is a few convolutions. The gradient flows back through the
sum unchanged, so even a very deep stack of blocks can be trained.
"""

import reprlib
from dataclasses import dataclass
from typing import Any, Self

from numpy.random import Generator

from refnet.core import checks
from refnet.core.checks import Shape, error_message
from refnet.core.initializers import Seed, generator
from refnet.core.layer import Layer
from refnet.core.tape import Tape
from refnet.layers.batch_norm2d import BatchNorm2d
from refnet.layers.conv2d import Conv2d
from refnet.layers.linear import Linear
from refnet.layers.max_pool2d import MaxPool2d
from refnet.layers.relu import ReLU
from refnet.layers.sequential import Sequential
from refnet.models.checkpoint import CONFIG
from refnet.models.config import Config
from refnet.models.pretrained import Pretrained

REDUCTION = 4  # how many times narrower a bottleneck is than its block's output


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(Config):
    num_channels: int = 3
    embedding_size: int = 64  # the channels that leave the stem
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)  # the channels of each stage
    depths: tuple[int, ...] = (3, 4, 6, 3)  # the blocks in each stage
    layer_type: str = "bottleneck"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False  # True puts the stride first, as the paper does.
    num_labels: int = 2

    sizes = ("num_channels", "embedding_size", "hidden_sizes", "num_labels")
    block_counts = ("depths",)
    fixed = {"hidden_act": "relu"}  # noqa: RUF012
    irrelevant = frozenset({"out_features", "out_indices", "stage_names"})  # for a backbone

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice(self, "layer_type", self.layer_type, ("basic", "bottleneck"))
        narrowest = REDUCTION if self.layer_type == "bottleneck" else 1
        for name, least in (("hidden_sizes", narrowest), ("depths", 1)):
            given = getattr(self, name)
            if not isinstance(given, list | tuple) or not 0 < len(given) == len(self.hidden_sizes):
                expected = "a list with an entry for each stage, in both hidden_sizes and depths"
                raise ValueError(error_message(self, name, f"is {reprlib.repr(given)}", expected))
            entries = (checks.integer(self, f"an entry of {name}", n, least) for n in given)
            object.__setattr__(self, name, tuple(entries))

    @classmethod
    def from_json(cls, settings: dict[str, Any]) -> Self:
        """transformers writes the names of the classes, and not their number."""
        names = settings.get("id2label")
        counted = {"num_labels": len(names)} if isinstance(names, dict) else {}
        return super().from_json(counted | settings)


class Chain(Layer):
    """Named layers, one after another. With none, it is the identity."""

    def __init__(self, **layers: Layer) -> None:
        self.names = tuple(layers)
        vars(self).update(layers)

    def forward(self, x: Any, **mode: Any) -> Any:
        tape = Tape(self, **mode)
        x = tape.input(x)
        for name in self.names:
            x = getattr(self, name)(x)
        return tape.finish(x)


def conv_norm(
    inputs: int, outputs: int, size: int, stride: int, rng: Generator, **then: Layer
) -> Chain:
    """The convolution has no bias, since batch norm would subtract it again."""
    conv = Conv2d(
        inputs, outputs, size, stride, size // 2, bias=False, weight_init="msra", seed=rng
    )
    return Chain(convolution=conv, normalization=BatchNorm2d(outputs), **then)


class ResidualBlock(Layer):
    def __init__(
        self, config: ResNetConfig, inputs: int, outputs: int, stride: int, rng: Generator
    ) -> None:
        # Where the shape changes, a 1 × 1 convolution projects x to the new one.
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = Chain() if keeps_shape else conv_norm(inputs, outputs, 1, stride, rng)
        if config.layer_type == "basic":
            self.layer = Sequential(
                conv_norm(inputs, outputs, 3, stride, rng, activation=ReLU()),
                conv_norm(outputs, outputs, 3, 1, rng, activation=Chain()),
            )
        else:  # A bottleneck does its costly 3 × 3 convolution on fewer channels.
            narrow = outputs // REDUCTION
            first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
            self.layer = Sequential(
                conv_norm(inputs, narrow, 1, first, rng, activation=ReLU()),
                conv_norm(narrow, narrow, 3, second, rng, activation=ReLU()),
                conv_norm(narrow, outputs, 1, 1, rng, activation=Chain()),
            )
        self.activation = ReLU()

    def forward(self, x: Any, **mode: Any) -> Any:
        tape = Tape(self, **mode)
        x = tape.input(x)
        return tape.finish(self.activation(self.layer(x) + self.shortcut(x)))


class GlobalAveragePool(Layer):
    def forward(self, x: Any, **mode: Any) -> Any:
        tape = Tape(self, **mode)
        batch, channels, height, width = x.shape
        mean = tape.input(x).reshape(batch, channels, height * width).mean(2)
        return tape.finish(mean.reshape(batch, channels, 1, 1))


class Flatten(Layer):
    def forward(self, x: Any, **mode: Any) -> Any:
        tape = Tape(self, **mode)
        return tape.finish(tape.input(x).reshape(*x.shape[:2]))


class ResNetModel(Layer):
    """The last stage's feature maps, and the mean of each."""

    def __init__(self, config: ResNetConfig, rng: Generator) -> None:
        # The stem halves the image twice, and each stage after the first halves it again.
        width, stages = config.embedding_size, list[Layer]()
        stem = conv_norm(config.num_channels, width, 7, 2, rng, activation=ReLU())
        self.embedder = Chain(embedder=stem, pooler=MaxPool2d(3, stride=2, padding=1))
        for outputs, depth in zip(config.hidden_sizes, config.depths, strict=True):
            stride = 2 if stages or config.downsample_in_first_stage else 1
            blocks = [ResidualBlock(config, width, outputs, stride, rng)]
            blocks += [ResidualBlock(config, outputs, outputs, 1, rng) for _ in range(depth - 1)]
            stages.append(Chain(layers=Sequential(*blocks)))
            width = outputs
        self.encoder = Chain(stages=Sequential(*stages))
        self.pooler = GlobalAveragePool()

    def forward(self, x: Any, **mode: Any) -> Any:
        tape = Tape(self, **mode)
        features = self.encoder(self.embedder(tape.input(x)))
        return tape.finish((features, self.pooler(features)))


class ResNet(Pretrained):
    """ResNet with random weights. The settings are those of `ResNetConfig`, by default ResNet-50's.

    x: (batch, num_channels, height, width), of any height and width. logits: (batch, num_labels).
    """

    model_type, config_type = "resnet", ResNetConfig
    architectures, base_name = ("ResNetForImageClassification",), "resnet"
    ignored_tensors = (".num_batches_tracked",)

    def __init__(self, *, seed: Seed = None, **settings: Any) -> None:
        self.config = config = ResNetConfig(**settings)
        rng = generator(self, seed)
        self.resnet = ResNetModel(config, rng)
        head = Linear(config.hidden_sizes[-1], config.num_labels, seed=rng)
        self.classifier = Sequential(Flatten(), head)

    def forward(self, x: Any, *, train: bool = False, seed: int | None = None) -> Any:
        tape = Tape(self, train, seed)
        x = tape.input(x)
        self.output_shape(x.shape)
        _, pooled = self.resnet(x)
        return tape.finish(self.classifier(pooled))

    def output_shape(self, x: Shape) -> Shape:
        x = checks.matching(self, "x", x, "batch", self.config.num_channels, "height", "width")
        return x[0], self.config.num_labels

    @property
    def labels(self) -> list[str]:
        """The name of each class, as the checkpoint has it, or else its number."""
        names = self.read_json(CONFIG).get("id2label")
        names = names if isinstance(names, dict) else {}
        return [str(names.get(str(index), index)) for index in range(self.config.num_labels)]
