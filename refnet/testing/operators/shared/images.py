"""What the layers of images share: their sizes, and their shapes in the benchmark."""

import math

from refnet.core.checks import Shape
from refnet.testing.cases.request import Inputs

IMAGES = Inputs(
    "batch channels height width",
    largest={"batch": 257, "channels": 2049, "height": 513, "width": 2049},
    usual={"batch": 2, "channels": 3, "height": 6},
    work=lambda sizes, budget: 4 * math.prod(sizes.values()),
)


def as_images(shape: Shape) -> Shape:
    """For the benchmark, (rows, cols) becomes `rows` nearly square planes of `cols` pixels."""
    if len(shape) != 2:
        return shape
    planes, pixels = shape
    channels = math.gcd(planes, 256)
    height = max(n for n in range(1, math.isqrt(pixels) + 1) if pixels % n == 0)
    return planes // channels, channels, height, pixels // height
