"""The cases of pooling and batch norm. In their images a channel's values are a pattern's row."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from refnet.core.checks import Shape
from refnet.core.registry import create
from refnet.layers.pool2d_base import Pool2d
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.cases.rows import MANY_ROWS, PATTERNS, ordinary
from refnet.testing.sizes import LARGEST_TESTED, Rule, Size, SizeSpec

AXES = ("batch", "channels", "height", "width")
KERNEL_SIZE = 2  # unless the options give one. A candidate could not tell it from its arguments.

SMALL = [(1, 1, 2, 2), (1, 2, 3, 4), (2, 3, 5, 7), (2, 4, 8, 8), (3, 5, 17, 33)]
# Whether a last window is added, cut short or dropped depends on the size modulo the stride.
EVERY_REMAINDER = [(1, 2, n, n + 1) for n in range(1, 13)]

SIZES = SizeSpec(
    {
        "batch": Size(257, usual=2),
        "channels": Size(2049, usual=3),
        "height": Size(513),
        "width": Size(2049, is_width=True),
    },
    measure=lambda case: dict(zip(AXES, case.inputs[0].shape, strict=True)),
    max_work=70_000,
    main_pair=("height", "width"),
)


def images(request: CaseRequest, kind: str, shapes: Sequence[Shape]) -> Iterator[CaseInputs]:
    """A case of this kind for each shape, or for the nearest that the request allows."""
    fitted = (request.fit(**dict(zip(AXES, shape, strict=True))) for shape in shapes)
    for shape in dict.fromkeys(tuple(sizes.values()) for sizes in fitted):
        batch, channels, height, width = shape
        if not request.wants(kind, width):
            continue
        request.check_fits(kind, *shape)
        rng, n = request.rng(kind, shape), batch * height * width
        if kind in ("random", "sizes", "strided", "many-rows", "huge"):
            rows = ordinary(rng, (channels, n))
        else:
            rows = np.resize(PATTERNS[kind].rows(rng, n, request.dtype.name), (channels, n))
        x = rows.reshape(channels, batch, height, width).swapaxes(0, 1)
        yield CaseInputs(kind, width, (x.astype(np.float64, order="C"),))


def _for_every_layer(request: CaseRequest, *kinds: str) -> Iterator[CaseInputs]:
    for kind in ("random", *kinds):
        yield from images(request, kind, SMALL)
    yield from images(request, "strided", SMALL[2:4])
    yield from images(request, "sizes", [tuple(sizes.values()) for sizes in request.sweep()])


def _pool(request: CaseRequest) -> Pool2d:
    layer = create(request.layer, **{"kernel_size": KERNEL_SIZE, **request.options})
    assert isinstance(layer, Pool2d)
    return layer


def _room_for_a_window(request: CaseRequest) -> dict[str, Rule]:
    height, width = (range(n, LARGEST_TESTED) for n in _pool(request)._smallest_image())
    return {"height": height, "width": width}


POOLING_SIZES = SIZES._replace(implied_rules=_room_for_a_window)


def pooling_cases(request: CaseRequest, *kinds: str) -> Iterator[CaseInputs]:
    height, width = _pool(request)._smallest_image()
    shapes = [(b, c, h + height - 1, w + width - 1) for b, c, h, w in EVERY_REMAINDER]
    cases = [*_for_every_layer(request, "padding", "nan", *kinds)]
    cases += images(request, "random", [shape for shape in shapes if shape not in SMALL])
    if height * width <= 16:
        cases += images(request, "many-rows", [(2, MANY_ROWS // 2, 1, 1)])
    if "batch" not in request.rules.restricted:
        cases += images(request, "huge", [(7, 4, 32, 32)])
    return (case._replace(options={"kernel_size": KERNEL_SIZE}) for case in cases)


BATCH_NORM_SIZES = SIZES._replace(
    implied_rules=lambda request: {"channels": request.option("num_features")}
)


def batch_norm_cases(request: CaseRequest) -> Iterator[CaseInputs]:
    kinds = ("one-hot", "constant", "padding", "large-mean", "tiny", "large-sum")
    cases = [*_for_every_layer(request, *kinds)]
    if (request.option("num_features") or 1) <= 256:
        cases += images(request, "large-mean", [(5, 2, 32, 64)])
        # The parameters' gradients are sums over a channel too.
        long_sums = images(request, "random", [(4, 2, 32, 32)])
        cases += [case._replace(kind="long-sum", dy=1.0) for case in long_sums]
    for case in cases:
        (x,) = case.inputs
        # A variance needs two values, and without eps a constant channel would be 0 / 0.
        varies = np.ptp(x.astype(request.dtype), axis=(0, 2, 3)).all()
        if x.size > x.shape[1] and (request.option("eps") or varies):
            yield case._replace(options={"num_features": x.shape[1]})


def as_images(shape: Shape) -> Shape:
    """For the benchmark, (rows, cols) becomes `rows` nearly square planes of `cols` pixels."""
    if len(shape) != 2:
        return shape
    planes, pixels = shape
    channels = math.gcd(planes, 256)
    height = max(n for n in range(1, math.isqrt(pixels) + 1) if pixels % n == 0)
    return planes // channels, channels, height, pixels // height
