"""Say what a photograph shows, with a ResNet that was trained on ImageNet.

    python examples/classify.py PHOTO [--model NAME] [--top N]

It needs the `models` extra, and downloads 47 MB on its first run. ImageNet's thousand classes are
mostly animals and things, so a portrait is classified by its clothes.
"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image, ImageOps

import refnet
from refnet._util.tables import printable
from refnet.cli.terminal import fail
from refnet.models.config import check_settings

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
# ResNets come with transformers' ConvNext image processor. These are its defaults.
DEFAULTS = {"size": 384, "crop_pct": 0.875, "resample": Image.Resampling.BICUBIC}
DEFAULTS |= {"do_rescale": True, "rescale_factor": 1 / 255}
DEFAULTS |= {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
# Of these settings, only the value given here is implemented.
FIXED = {"do_resize": True, "do_center_crop": False, "do_pad": False, "default_to_square": False}
FIXED |= {"data_format": "channels_first"}
# These change nothing in an RGB picture that is neither cropped a second time nor padded.
IRRELEVANT = {"image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb"}
IRRELEVANT |= {"crop_size", "pad_size", "device", "return_tensors", "disable_grouping"}


def main(
    photo: Annotated[Path, typer.Argument(help="A file such as a JPEG or a PNG.")],
    name: Annotated[
        str, typer.Option("--model", help="A hub name or a folder.")
    ] = "microsoft/resnet-18",
    top: Annotated[int, typer.Option(min=1, help="How many classes to list.")] = 5,
) -> None:
    """List the likeliest classes of a photograph."""
    try:
        image = read_photo(photo)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        fail(f"cannot read {str(photo)!r} as a photograph ({error})")
    try:
        model = refnet.load_pretrained(name)
        if not isinstance(model, refnet.ResNet):
            fail(f"{name!r} is a {type(model).__name__}; expected a ResNet")
        settings = model.read_json(PROCESSOR).get("image_processor")  # Newer files have it here.
        logits = model(preprocess(image, settings or model.read_json(PREPROCESSOR))[None])
    except (OSError, ValueError, TypeError, ImportError) as error:
        fail(str(error))

    probabilities, labels = refnet.Softmax()(logits)[0], model.labels
    for index in np.argsort(-probabilities)[:top]:
        print(f"{probabilities[index]:6.1%}  {printable(labels[index])}")


def read_photo(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)  # A camera only notes which way up it was held.
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to 255 and not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def preprocess(image: Image.Image, settings: dict[str, Any]) -> np.ndarray:
    """The image as the model saw those that it was trained on: (3, size, size), and normalised."""
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    if not str(kind).startswith("ConvNext"):
        raise ValueError(f"the model has no {PREPROCESSOR} for ConvNext's image processor")
    check_settings(PREPROCESSOR, settings, IRRELEVANT.union(DEFAULTS), FIXED)
    settings = DEFAULTS | {name: value for name, value in settings.items() if value is not None}

    size = settings["size"]
    size = size.get("shortest_edge") if isinstance(size, dict) else size
    if not isinstance(size, int):
        raise ValueError(
            f"{PREPROCESSOR} has the size {settings['size']}; expected a shortest_edge"
        )
    # From 384 pixels on, the processor squeezes the whole picture into the square.
    box = central_square(image, size, settings["crop_pct"]) if size < 384 else None
    pixels = np.asarray(image.resize((size, size), settings["resample"], box), np.float64)
    if settings["do_rescale"]:
        pixels = pixels * settings["rescale_factor"]
    if settings["do_normalize"]:
        pixels = (pixels - settings["image_mean"]) / settings["image_std"]
    return pixels.transpose(2, 0, 1).astype(np.float32)


def central_square(image: Image.Image, size: int, crop_pct: float) -> tuple[float, ...]:
    """What is left if the shorter side is scaled to size / crop_pct, and the middle is cut out.

    It is (left, top, right, bottom) in the image's own pixels, so that only this part is scaled.
    """
    sides = np.array(image.size)
    scaled = sides * int(size / crop_pct) // sides.min()
    corner = (scaled - size) // 2
    return (*(corner * sides / scaled), *((corner + size) * sides / scaled))


if __name__ == "__main__":
    typer.run(main)
