"""A layer with inputs to match, from a name and a shape. The layer's spec says how."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refnet._util.dtypes import as_dtype
from refnet.benchmark.timers import Timer
from refnet.core.checks import Shape
from refnet.core.layer import Layer
from refnet.core.registry import LAYERS, create
from refnet.cuda import to_device
from refnet.testing.cases.limits import check_elements
from refnet.testing.cases.request import Options
from refnet.testing.numerics.passes import map_outputs
from refnet.testing.operators import all_specs, spec_of_class
from refnet.testing.options import check_options_fit, with_placeholders
from refnet.testing.spec import Benchmark, Fused, Input, Labels, Spec

MAX_ELEMENTS = 2**28  # One array may have 1 GB. Checking the result takes several copies.

# What `refnet bench` times: by label, a registry name and the constructor's options.
SUITE: dict[str, tuple[str, dict[str, Any]]] = {
    f"{spec.name} {word}".strip(): (spec.name, dict(options))
    for spec in all_specs().values()
    if spec.benchmark
    for word, options in spec.benchmark.variants.items()
}
# The layers that multiply matrices, whose weights and work grow with the square of the width.
MATRICES = tuple(
    name for name, s in all_specs().items() if s.benchmark and s.benchmark.matrix_products
)


# The entries that are also timed at a size that only a fused kernel has the memory for.
FUSED: dict[str, Fused] = {
    f"{spec.name} {fused.variant}": fused
    for spec in all_specs().values()
    if spec.benchmark and (fused := spec.benchmark.fused)
}


# The shapes at which a layer is timed in each place, unless its spec has its own. On a GPU every
# input of a memory-bound layer has 256 MB or more, far beyond the card's cache.
SHAPES: dict[str, list[Shape]] = {
    "cpu": [(32_768, 32), (4096, 1024)],
    "emulator": [(8, 64)],
    "gpu": [(524_288, 128), (16_384, 4096), (8192, 32_768)],
}
MATRIX_SHAPES = SHAPES | {"cpu": [(1024, 256)], "gpu": [(1024, 1024), (4096, 4096)]}


def sweep(
    label: str, timer: Timer, dtype: str = "float32", kernels: str | None = None
) -> list[Shape]:
    """The shapes to time. Only a tuned kernel has the memory for a fused entry's."""
    if timer.on_gpu and kernels != "plain" and label in FUSED:
        from refnet.cuda.tuned.device.tensor_cores import has_tensor_cores  # It loads Numba.

        if has_tensor_cores(as_dtype(dtype)):
            return [FUSED[label].shape]
    name = SUITE[label][0]
    usual = MATRIX_SHAPES if name in MATRICES else SHAPES
    return list(benchmark_of(all_specs()[name]).shapes.get(timer.place) or usual[timer.place])


@dataclass(frozen=True)
class Workload:
    spec: Spec
    layer: Layer
    inputs: tuple[Any, ...]
    dy: Any
    differentiable: int  # how many of the inputs, from the first, have a gradient

    def on_device(self, kernels: str | None = None) -> "Workload":
        dy = map_outputs(lambda part: None if part is None else to_device(part), self.dy)
        inputs = tuple(map(to_device, self.inputs))
        return replace(self, layer=self.layer.on("cuda", kernels), inputs=inputs, dy=dy)

    def part(self, index: Any) -> "Workload":
        return replace(self, inputs=tuple(x[index] for x in self.inputs), dy=self.dy[index])

    def least_traffic(self, direction: str) -> int:
        """The bytes that move if each input is read once and each output written once."""
        x, y = sum(x.nbytes for x in self.inputs[: self.differentiable]), first_of(self.dy).nbytes
        params = sum(param.nbytes for param in self.layer.params.values())
        if direction == "forward":
            return x + params + y
        benchmark = benchmark_of(self.spec)
        read = y + x * benchmark.backward_reads_input(self.layer)
        read += params * benchmark.backward_reads_params
        return read + x + params  # the gradients are as large as what they belong to


def first_of(y: Any) -> Any:
    """An output, or its gradient, without the states that an LSTM adds."""
    return y[0] if isinstance(y, tuple) else y


def workload(
    name: str,
    shape: Shape,
    dtype: str,
    options: Options,
    max_flops: float = math.inf,
    max_elements: int = MAX_ELEMENTS,
) -> Workload:
    """`shape` is the first input's, or an embedding's output's. Too large a one is a ValueError."""
    check_workload(name, shape, options, max_flops, max_elements)
    spec = spec_of_class(LAYERS[name])
    benchmark = benchmark_of(spec)
    shape = _as_sequences(benchmark, shape)
    layer = create(name, **_all_options(name, benchmark, shape, options)).astype(dtype)

    differentiable = benchmark.inputs(layer, shape)
    inputs = [*differentiable, *benchmark.fixed_inputs(layer, shape)]
    shapes = [x.shape if isinstance(x, Labels) else x for x in inputs]
    y: Any = layer.output_shape(*shapes)
    has_states = bool(y) and isinstance(y[0], tuple)
    for array in (*shapes, y[0] if has_states else y):
        check_elements(name, "an input or its output", math.prod(array), max_elements)
    # Options can ask for far more than was estimated from the shape. The estimate leaves out the
    # element-wise work, and the factor of 2 allows for that.
    if benchmark_of(spec).matrix_products and (flops := layer.flops(*shapes)) > 2 * max_flops:
        raise _too_much_work(name, flops, max_flops)

    rng = np.random.default_rng(0)

    def draw(x: Input) -> np.ndarray:
        if isinstance(x, Labels):
            return rng.integers(0, x.classes, x.shape)
        return np.asarray(rng.standard_normal(x, np.float32), dtype)

    arrays = tuple(map(draw, inputs))
    dy = (draw(y[0]), *[None] * len(y[1:])) if has_states else draw(y)
    return Workload(spec, layer, arrays, dy, len(differentiable))


def check_workload(
    name: str,
    shape: Shape,
    options: Options,
    max_flops: float = math.inf,
    max_elements: int = MAX_ELEMENTS,
) -> None:
    """Raise ValueError for a workload that cannot be made or is too large, without allocating."""
    if name not in LAYERS:
        raise ValueError(f"layer is {name!r}; expected one of {', '.join(sorted(LAYERS))}")
    spec = spec_of_class(LAYERS[name])
    benchmark = benchmark_of(spec)
    shape = _as_sequences(benchmark, shape)
    side = benchmark.matrix_side(shape)
    check_elements(
        name, "its largest array", math.prod(shape[:-1]) * max(side, shape[-1]), max_elements
    )
    if (flops := 2 * benchmark_of(spec).matrix_products * math.prod(shape) * side) > max_flops:
        raise _too_much_work(name, flops, max_flops)
    check_options_fit(name, _all_options(name, benchmark, shape, options), max_elements)


def benchmark_of(spec: Spec) -> Benchmark:
    if spec.benchmark is None:
        advice = "call it on your own inputs, inside refnet.emulator.profile()"
        raise ValueError(f"one shape does not describe the inputs of {spec.name}; {advice}")
    return spec.benchmark


def _too_much_work(name: str, flops: int, limit: float) -> ValueError:
    return ValueError(f"{name} needs {flops:,} operations at that size; the limit is {limit:,}")


def _as_sequences(benchmark: Benchmark, shape: Shape) -> Shape:
    """For a layer that takes sequences, (rows, features) becomes (batch, steps, features)."""
    if benchmark.max_steps is None or len(shape) != 2:
        return shape
    steps = math.gcd(shape[0], benchmark.max_steps)
    return shape[0] // steps, steps, shape[1]


def _all_options(name: str, benchmark: Benchmark, shape: Shape, given: Options) -> Options:
    seed = {"seed": 0} if "seed" in inspect.signature(LAYERS[name]).parameters else {}
    return with_placeholders(name, {**seed, **benchmark.options(shape), **given}, size=shape[-1])
