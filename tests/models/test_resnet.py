"""What needs no peer: sizes, files, memory and bad input. tests/peers has the numbers."""

import json
import runpy
import tracemalloc

import numpy as np
import pytest
import typer
from PIL import ExifTags, Image
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import refnet
from refnet.core.initializers import shapes_only
from tests.helpers import ROOT, assert_close

TINY = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 2], "num_labels": 3}
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "classify.py"))


@pytest.fixture
def x(rng):
    return rng.normal(1, 2, (2, 3, 17, 12)).astype(np.float32)


@pytest.fixture
def model(x):
    model = refnet.ResNet(**TINY, seed=0)
    model(x, train=True)
    return model


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def change_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    ("settings", "count"),  # those of microsoft/resnet-18 and microsoft/resnet-50
    [
        ({"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4}, 11689512),
        ({}, 25557032),
    ],
)
def test_resnet_18_and_50_have_their_numbers_of_parameters(settings, count):
    with shapes_only():
        model = refnet.ResNet(**settings, num_labels=1000)
    assert sum(param.size for param in model.params.values()) == count


@pytest.mark.thorough
def test_it_learns(rng):
    model, loss = refnet.ResNet(**TINY, layer_type="basic", seed=0), refnet.SoftmaxCrossEntropy()
    optimizer, target = refnet.Adam(model, lr=0.03), np.arange(12) % 3
    x = rng.normal(np.eye(3)[target, :, None, None], size=(12, 3, 16, 16)).astype(np.float32)
    for _ in range(40):
        logits, cache = model.forward(x, train=True)
        (dlogits, _), _ = loss.backward(1.0, loss.forward(logits, target)[1])
        optimizer.step(model.backward(dlogits, cache)[1])
    assert model(x).argmax(1).tolist() == target.tolist()


def test_a_folder_keeps_the_running_statistics_and_16_bits_do_not_round_them(model, folder, x):
    assert np.array_equal(refnet.load_pretrained(folder)(x), model(x))
    narrow = refnet.load_pretrained(folder, dtype="float16")
    np.testing.assert_equal(narrow.buffers, model.buffers)
    assert_close(narrow(x.astype(np.float16)), model(x), atol=0.02)


def test_a_file_needs_the_running_statistics_but_not_their_count(folder, model, x):
    path = folder / "model.safetensors"
    tensors = {name: t for name, t in load_file(path).items() if t.dtype == np.float32}
    save_file(tensors, path)
    assert np.array_equal(refnet.load_pretrained(folder)(x), model(x))
    del tensors["resnet.embedder.embedder.normalization.running_var"]
    save_file(tensors, path)
    with pytest.raises(ValueError, match=r"the weights lack .*normalization\.running_var"):
        refnet.load_pretrained(folder)


def test_a_call_keeps_no_caches(rng):
    x = rng.standard_normal((2, 3, 64, 64), np.float32)

    def peak(depth, method):
        model = refnet.ResNet(embedding_size=4, hidden_sizes=[64], depths=[depth], seed=0)
        tracemalloc.start()
        getattr(model, method)(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(12, "__call__") < 1.2 * peak(2, "__call__") < peak(12, "forward") / 3


def test_one_pixel_is_enough_and_a_batch_may_be_empty(model):
    assert model(np.ones((1, 3, 1, 1), np.float32)).shape == (1, 3)
    assert model(np.ones((0, 3, 9, 9), np.float32)).shape == (0, 3)


@pytest.mark.parametrize("shape", [(1, 8, 8, 3), (3, 8, 8)], ids=str)
def test_another_layout_is_refused(model, shape):
    with pytest.raises(ValueError, match=r"ResNet: x .* expected \(batch, 3, height, width\)"):
        model(np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'; expected 'relu'"),
        ({"groups": 32}, "does not implement the setting 'groups'"),
        ({"layer_type": "preactivation"}, "layer_type is 'preactivation'"),
        ({"architectures": ["ResNetBackbone"]}, "the architecture is 'ResNetBackbone'"),
        ({"depths": [1]}, r"depths is \[1\]; expected a list with an entry for each stage"),
        ({"hidden_sizes": 8}, "hidden_sizes is 8; expected a list"),
        ({"hidden_sizes": [4, 3]}, "an entry of hidden_sizes is 3; .* at least 4"),
        ({"hidden_sizes": [4, 10**9]}, "the longest axis of a tensor"),
        ({"hidden_sizes": [4] * 999, "depths": [1] * 999}, "the number of tensors"),
        ({"num_labels": 2}, r"'classifier.1.weight' has shape \(3, 8\)"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:20],
)
def test_a_setting_is_refused_by_name(folder, settings, message):
    change_config(folder, **settings)
    with pytest.raises(ValueError, match=message):
        refnet.load_pretrained(folder)


# The example


def classify(*args):
    app = typer.Typer()
    app.command()(EXAMPLE["main"])
    return CliRunner().invoke(app, list(map(str, args)))


def blocks(*colours):
    """Four blocks of colour, which a JPEG keeps, in a picture that is wider than it is high."""
    return np.array(colours, np.uint8).reshape(2, 2, -1).repeat(16, 0).repeat(32, 1)


COLOURS = blocks((255, 0, 0), (0, 204, 0), (0, 0, 153), (255, 255, 255))
GREYS = blocks(0, 60, 128, 255)


def sideways():
    image = Image.fromarray(np.rot90(COLOURS))
    image.getexif()[ExifTags.Base.Orientation] = 6  # turn it clockwise to view it
    return image, {"exif": image.getexif()}


def black_but_transparent():
    return Image.fromarray(blocks((255, 0, 0, 255), (0, 204, 0, 255), (0, 0, 153, 255), [0] * 4))


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("sideways.JPG", *sideways(), COLOURS),
        ("sideways.png", *sideways(), COLOURS),
        ("progressive.jpeg", Image.fromarray(COLOURS), {"progressive": True}, COLOURS),
        ("cmyk.jpg", Image.fromarray(COLOURS).convert("CMYK"), {}, COLOURS),
        ("grey.jpg", Image.fromarray(GREYS[..., 0]), {}, GREYS),
        ("grey-16-bit.png", Image.fromarray(GREYS[..., 0] * np.uint16(257)), {}, GREYS),
        ("grey-alpha.png", Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), {}, GREYS),
        ("alpha.png", black_but_transparent(), {}, COLOURS),
        ("palette.png", black_but_transparent().quantize(), {}, COLOURS),
        ("a-png-by-another-name.jpg", Image.fromarray(COLOURS), {"format": "png"}, COLOURS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_photograph_is_read_as_a_viewer_shows_it(name, image, options, expected, tmp_path):
    image.save(tmp_path / name, quality=100, subsampling=0, **options)
    got = EXAMPLE["read_photo"](tmp_path / name)
    assert_close(np.asarray(got), np.broadcast_to(expected, COLOURS.shape), atol=2)


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(COLOURS).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def write_preprocessor(folder, **settings):
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": 16} | settings
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def test_the_example_lists_the_likeliest_labels_as_text(model, folder, photo):
    model.params["classifier.1.weight"] = np.zeros((3, 8))
    model.params["classifier.1.bias"] = np.log([0.3, 0.1, 0.6])
    model.save_pretrained(folder)
    change_config(folder, id2label={"2": "[red]crème\x1b[2J", "1": "cat", "0": "dog"})
    write_preprocessor(folder)
    printed = classify(photo, "--model", folder, "--top", 2).output
    assert printed == " 60.0%  [red]crème\\x1b[2J\n 30.0%  dog\n"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda photo, _: photo.unlink(), "No such file"),
        (lambda photo, _: photo.write_text("a cat"), "as a photograph"),
        (lambda photo, _: photo.write_bytes(photo.read_bytes()[:80]), "truncated"),
        (
            lambda _, folder: (folder / "preprocessor_config.json").unlink(),
            "no preprocessor_config",
        ),
        (lambda _, folder: write_preprocessor(folder, do_center_crop=True), "do_center_crop"),
        (lambda _, folder: write_preprocessor(folder, do_flip_channel_order=True), "do_flip"),
        (
            lambda _, folder: (folder / "processor_config.json").write_text(
                '{"image_processor": {"image_processor_type": "ViTImageProcessor"}}'
            ),
            "for ConvNext's image processor",
        ),
        (lambda _, folder: write_preprocessor(folder, size={"height": 9}), "a shortest_edge"),
    ],
)
def test_the_example_names_what_is_wrong(spoil, message, photo, folder):
    write_preprocessor(folder)
    spoil(photo, folder)
    result = classify(photo, "--model", folder)
    (line,) = result.output.splitlines()
    assert (result.exit_code, message in line) == (2, True), line
