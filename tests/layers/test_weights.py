import json
import os
import struct
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from refnet import GatedResidualNetwork, Linear, ReLU, Sequential
from refnet.core import weights
from refnet.optim import SGD
from tests.helpers import f32, python


def test_round_trip(tmp_path, device, dtype):
    saved, loaded = (GatedResidualNetwork(3, 4, 5, seed=s).astype(dtype).on(device) for s in (0, 1))
    saved.save(tmp_path / "gewichte ü.safetensors")
    loaded.load(str(tmp_path / "gewichte ü.safetensors"))
    for name, param in saved.params.items():
        np.testing.assert_array_equal(np.asarray(loaded.params[name]), param, strict=True)


def test_a_file_of_format_1_still_opens():
    layer = Linear(2, 1)
    layer.load(Path(__file__).with_name("format_1.safetensors"))
    assert layer([10, 100]) == 10 * 1.5 - 100 * 2 + 0.25


def test_a_layer_without_parameters(tmp_path):
    ReLU().save(tmp_path / "none")
    ReLU().load(tmp_path / "none")
    with pytest.raises(ValueError, match=r"lacks \['weight', 'bias'\]"):
        Linear(1, 1).load(tmp_path / "none")


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("accident", [KeyboardInterrupt(), OSError(28, "No space left")])
def test_an_interrupted_save_leaves_the_old_file_whole(tmp_path, monkeypatch, call, accident):
    path = tmp_path / "weights"
    Linear(2, 2, seed=0).save(path)
    before = path.read_bytes()

    def interrupt(*args):
        raise accident

    monkeypatch.setattr(os, call, interrupt)
    with pytest.raises(type(accident)):
        Linear(2, 2, seed=1).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    Linear(1, 1).save(link)
    assert link.is_symlink()
    assert target.stat().st_size > 0
    assert target.stat().st_mode & 0o777 == 0o600


def test_missing_files_and_folders_are_named(tmp_path):
    for method in (Linear(1, 1).save, Linear(1, 1).load):
        with pytest.raises(FileNotFoundError, match=r"nowhere.weights"):
            method(tmp_path / "nowhere" / "weights")


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"\xff" * 8 + b[8:]])
def test_a_damaged_file_is_refused(tmp_path, damage):
    path = tmp_path / "weights"
    Linear(1, 1).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="weights' is not a whole safetensors file"):
        Linear(1, 1).load(path)


def test_a_newer_format_and_an_unknown_dtype_are_refused(tmp_path):
    path, layer = tmp_path / "weights", Linear(1, 1, bias=False)
    save_file({"weight": f32([[1]])}, path, metadata={"refnet_format": "2"})
    with pytest.raises(ValueError, match="a newer refnet wrote it"):
        layer.load(path)

    save_file({"weight": np.int8([[1]])}, path)
    with pytest.raises(TypeError, match="has 'weight' as I8; expected one of F16, BF16, F32, F64"):
        layer.load(path)


def bfloat16_file(folder, bits):
    header = json.dumps({"weight": {"dtype": "BF16", "shape": [1, 1], "data_offsets": [0, 2]}})
    path = folder / "bf16"
    path.write_bytes(struct.pack(f"<Q{len(header)}sH", len(header), header.encode(), bits))
    return path


def test_a_bfloat16_file_is_read_before_anything_has_imported_ml_dtypes(tmp_path):
    script = "import refnet, sys; f = refnet.Linear(1, 1, bias=False); f.load(sys.argv[1])"
    result = python("-c", f"{script}; print(f([1.0])[0])", bfloat16_file(tmp_path, 0x3FC0))
    assert result.stdout == "1.5\n", result.stderr


@pytest.mark.filterwarnings("error")
def test_a_bfloat16_file_is_read_exactly(tmp_path, dtype, device):
    layer = Linear(1, 1, bias=False).astype(dtype).on(device)
    layer.load(bfloat16_file(tmp_path, 0xBF81))
    assert (float(np.asarray(layer.params["weight"]).item()), layer.dtype) == (-(1 + 2**-7), dtype)
    if dtype == np.float16:
        with pytest.warns(UserWarning, match=r"bfloat16 .* to float16.*astype\(np.float32\)"):
            layer.load(bfloat16_file(tmp_path, 0x3081))  # about 2⁻³⁰
        with pytest.raises(ValueError, match=r"holds 65536.*; expected values that fit in float16"):
            layer.load(bfloat16_file(tmp_path, 0x4780))


def test_loading_into_a_narrower_layer_warns(tmp_path):
    Linear(1, 1).astype("float64").save(tmp_path / "weights")
    with pytest.warns(UserWarning, match=r"rounded to float32.*astype\(np.float64\)"):
        Linear(1, 1).load(tmp_path / "weights")


def peak_bytes(function, *args):
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("saved", ["layer", "tied layer", "optimizer"])
def test_saving_copies_nothing_and_loading_makes_one_copy(tmp_path, monkeypatch, saved):
    monkeypatch.setattr(weights, "CHUNK", 1000)
    owner = layer = Sequential(Linear(512, 512, bias=False), Linear(512, 512, bias=False))
    size = 2 * 512 * 512 * 4
    if saved == "tied layer":
        layer.tie("0.weight", "1.weight")
        size //= 2
    if saved == "optimizer":
        owner = SGD(layer, lr=0.1, momentum=0.9)
        owner.step(layer.params)
    assert peak_bytes(owner.save, tmp_path / "file") < 0.1 * size
    assert size <= peak_bytes(owner.load, tmp_path / "file") < 1.1 * size


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_lack_of_memory_is_a_memory_error_and_changes_nothing(tmp_path):
    script = """if True:
        import resource, sys, refnet
        layer = refnet.Sequential(*(refnet.Linear(1024, 2048) for _ in range(4)))  # 32 MiB
        before = layer.params
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**22, resource.RLIM_INFINITY))
        layer.save(sys.argv[1])
        try:
            layer.load(sys.argv[1])
        except MemoryError:
            print(all(layer.params[name] is before[name] for name in before))
    """
    result = python("-c", script, tmp_path / "weights")
    assert result.stdout == "True\n", result.stderr


def test_the_safetensors_library_reads_what_is_written_and_the_reverse(tmp_path, dtype):
    tensors = {
        "odd": np.arange(3).astype(dtype),
        "transposed ü": np.arange(6.0).reshape(2, 3).T,
        "scalar": np.array(2, np.float32),
        "empty": np.zeros((0, 2), np.float32),
    }
    weights.write_weights(tmp_path / "ours", tensors)
    save_file({name: array.copy() for name, array in tensors.items()}, tmp_path / "theirs")
    with weights.open_safetensors(tmp_path / "theirs") as file:
        for read in (load_file(tmp_path / "ours"), file.tensors):
            assert read.keys() == tensors.keys()
            for name, array in tensors.items():
                np.testing.assert_array_equal(np.asarray(read[name]), array, strict=True)


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 1},
        {"a": entry(shape=[2])},
        {"a": entry(shape=[-1, -1])},
        {"a": entry(shape=[1.0])},
        {"a": entry(dtype=None)},
        {"a": entry(offsets=[4, 8])},
        {"a": entry(), "b": entry()},
        {"a": entry(shape=[2**40], offsets=[0, 2**42])},
        {"a": entry(), "__metadata__": {"key": 1}},
    ],
)
def test_a_header_that_does_not_describe_the_file_is_refused(tmp_path, header):
    text = json.dumps(header).encode()
    (tmp_path / "file").write_bytes(struct.pack("<Q", len(text)) + text + bytes(4))
    with pytest.raises(ValueError, match="is not a whole safetensors file"):
        Linear(1, 1).load(tmp_path / "file")
