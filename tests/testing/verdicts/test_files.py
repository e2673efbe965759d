"""`refnet export` and `refnet verify`, and `refnet check`."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy.special import softmax

from benchmarks.implementations import correct
from refnet._util.dtypes import as_dtype
from refnet.testing.operators import all_specs
from tests.helpers import ROOT, command, python

SMALL = ("--max-width", 2)
CASE = "random-2x2"


def answer(folder, save=np.save, suffix=".npy"):
    """Do as another program would, with only the manifest to go by."""
    for case in json.loads((folder / "manifest.json").read_text())["cases"]:
        arguments = [
            np.load(folder / case["name"] / f["file"]) for f in case["inputs"] + case["params"]
        ]
        dy = np.load(folder / case["name"] / case["dy"][0]["file"])
        forward, backward = correct.layer_norm()
        results = (forward(*arguments), *backward(dy, *arguments))
        for result, array in zip(case["results"], results, strict=True):
            save(folder / case["name"] / (result["stem"] + suffix), array)


@pytest.fixture(scope="module")
def answered_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    assert command("export", "layer_norm", folder, *SMALL).exit_code == 0
    answer(folder)
    return folder


@pytest.fixture
def answered(answered_once, tmp_path):
    return shutil.copytree(answered_once, tmp_path / "cases")


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.exhaustive
def test_the_c_program(tmp_path):
    program, folder = tmp_path / "softmax", tmp_path / "cases"
    source = ROOT / "examples" / "softmax_round_trip.c"
    subprocess.run(["cc", "-O2", "-Wall", "-Werror", "-o", program, source, "-lm"], check=True)
    assert command("export", "softmax", folder, "--max-width", 130).exit_code == 0
    assert command("verify", folder).exit_code == 1

    subprocess.run([program, *(path for path in folder.iterdir() if path.is_dir())], check=True)
    done = command("verify", folder)
    assert (done.exit_code, "forward and backward: ok" in done.output) == (0, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("save", "suffix"),
    [
        (lambda path, x: np.save(path, np.asfortranarray(x.astype(">f4"))), ".npy"),
        (lambda path, x: x.tofile(path), ".bin"),
    ],
)
def test_results_in_each_form(save, suffix, tmp_path):
    command("export", "layer_norm", tmp_path, "--max-width", 4, "--skip", "many-rows")
    answer(tmp_path, save, suffix)
    assert json.loads(command("verify", tmp_path, "--json").stdout)["ok"] is True


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("wider", ["<f4", ">f8", "longdouble"])
def test_a_result_may_have_any_wider_type(dtype, wider, tmp_path):
    sizes = ("--size=rows=2", "--size=width=3")
    assert command("export", "softmax", tmp_path, f"--dtype={dtype}", *sizes).exit_code == 0

    def verify(factor):
        for path in tmp_path.glob("*/input_0.npy"):
            x = np.load(path).view(as_dtype(dtype)).astype(float)
            with np.errstate(invalid="ignore"):
                np.save(path.with_name("output.npy"), (factor * softmax(x, -1)).astype(wider))
        return command("verify", tmp_path, "--forward-only", "--strict").exit_code

    # An error of 1e-4 is less than a rounding to 16 bits, which a wider result has been spared.
    assert (verify(1), verify(1.0001)) == (0, 1)


def claim(shape):
    def write(path):
        with path.open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)

    return write


def as_raw(contents):
    return lambda path: path.rename(path.with_suffix(".bin")).write_bytes(contents)


def link_outside(path):
    path.symlink_to(path.rename(path.parents[2] / "elsewhere.npy"))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (Path.unlink, "output.npy or random-2x2/output.bin is missing"),
        (lambda path: path.write_bytes(b""), "output.npy is not a whole .npy file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "output.npy is not a whole"),
        (lambda path: path.write_bytes(path.read_bytes() + b"0"), "output.npy has 1 bytes after"),
        (lambda path: np.save(path, np.load(path).ravel()), "output.npy has shape (4,); expected"),
        (lambda path: np.save(path, np.load(path).astype("f2")), "output.npy has dtype float16"),
        (lambda path: np.save(path, np.load(path).astype(object)), "output.npy is not a whole"),
        (claim((2**20, 2**20)), "output.npy is not a whole"),
        (claim((2**62, 2**62)), "output.npy is not a whole"),
        (as_raw(bytes(15)), "output.bin has 15 bytes; expected 16"),
        (as_raw(bytes(32)), "output.bin has 32 bytes; expected 16"),
        (lambda path: path.with_suffix(".bin").touch(), "output.bin both exist"),
        (link_outside, "output.npy leads outside the folder"),
        (lambda path: path.unlink() or os.mkfifo(path), "output.npy is missing"),
    ],
)
@pytest.mark.exhaustive
def test_a_bad_result_fails_and_its_file_is_named(damage, problem, answered):
    damage(answered / CASE / "output.npy")
    done = command("verify", answered)
    assert (done.exit_code, problem in done.output, "1 of " in done.output) == (1, True, True)


def test_a_wrong_value_and_forward_only(answered):
    np.save(answered / CASE / "d_bias.npy", np.float32([np.nan, 0]))
    report = json.loads(command("verify", answered, "--json").stdout)
    (failed,) = (case for case in report["cases"] if case["result"] == "failed")
    assert (failed["name"], failed["tensors"][-1]["got"]) == (CASE, "nan")
    done = command("verify", answered, "--forward-only")
    assert (done.exit_code, "forward only: ok" in done.output) == (0, True)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda m: m.update(format=2), "has format 2; this refnet reads 1"),
        (lambda m: m.update(cases=[]), "manifest.json is damaged"),
        (lambda m: m["cases"][0].update(results=[]), "manifest.json is damaged"),
        (lambda m: m["cases"][0].update(name=".."), "leads outside the folder"),
        (lambda m: m["cases"][0]["results"][0].update(allowed="../../x.npy"), "leads outside"),
        (lambda m: m["cases"][-1]["options"].update(normalized_shape=10**12), "the limit is"),
    ],
)
def test_a_damaged_manifest(edit, problem, answered):
    edit_manifest(answered, edit)
    done = command("verify", answered)
    assert (done.exit_code, problem in done.output) == (2, True)


def test_export_overwrites_nothing_unless_told_to(answered):
    (answered / "manifest.json").unlink()
    (answered / CASE / "dy.npy").write_text("mine")
    done = command("export", "layer_norm", answered, *SMALL)
    assert (done.exit_code, "--force" in done.output) == (2, True)
    assert (answered / CASE / "dy.npy").read_text() == "mine"
    assert command("verify", answered).exit_code == 2
    assert command("export", "layer_norm", answered, *SMALL, "--force").exit_code == 0
    done = command("verify", answered)
    assert (done.exit_code, "give --forward-only" in done.output) == (1, True)
    answer(answered)
    assert command("verify", answered).exit_code == 0


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "my web app"}',
        '{"format": 1, "cases": []}',
        '{"format": 2, "layer": "a", "dtype": "a", "compute": "a", "summation": "a", "cases": []}',
        "[1]",
        "not JSON",
    ],
)
@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_export_never_replaces_a_manifest_that_is_not_its_own(text, flags, tmp_path):
    (tmp_path / "manifest.json").write_text(text)
    done = command("export", "relu", tmp_path, *SMALL, *flags)
    assert (done.exit_code, "Choose another folder" in done.output) == (2, True)
    assert contents(tmp_path) == {"manifest.json": text.encode()}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "arguments",
    [
        ["softmax", *SMALL],
        ["layer_norm", *SMALL, "--dtype=float16", "--option", "affine=False"],
        ["layer_norm", "--max-width=1"],
    ],
)
def test_force_leaves_nothing_of_an_earlier_export_and_all_else(arguments, answered, tmp_path):
    layer, *flags = arguments
    mine = {"notes.npy": b"a", f"{CASE}/my_output.npy": b"b"}
    for name, text in mine.items():
        (answered / name).write_bytes(text)
    (answered / CASE / "d_bias.npy").rename(answered / CASE / "d_bias.bin")
    assert command("export", layer, answered, *flags, "--force").exit_code == 0

    assert command("export", layer, tmp_path / "fresh", *flags).exit_code == 0
    assert contents(answered) == contents(tmp_path / "fresh") | mine | {CASE: False}


@pytest.mark.parametrize(
    ("case", "file"),
    [(".", "mine.npy"), ("..", "mine.npy"), (CASE, "../mine.npy"), (CASE, "mine.txt")],
)
def test_an_edited_manifest_cannot_make_force_delete_other_files(case, file, answered, tmp_path):
    (answered / case / file).write_text("mine")
    edit_manifest(answered, lambda m: m["cases"][0].update(name=case, dy=[{"file": file}]))
    before = contents(tmp_path)
    assert command("export", "relu", answered, *SMALL, "--force").exit_code == 2
    assert contents(tmp_path) == before


def test_force_writes_through_no_link(answered):
    (answered / "mine.txt").write_text("mine")
    (answered / CASE / "dy.npy").unlink()
    (answered / CASE / "dy.npy").symlink_to(answered / "mine.txt")
    assert command("export", "layer_norm", answered, *SMALL, "--force").exit_code == 0
    assert (answered / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize("layer", sorted(set(all_specs()) - {"dropout"}))
@pytest.mark.exhaustive
def test_the_expected_values_pass_as_results_in_bfloat16(layer, tmp_path):
    command("export", layer, tmp_path, "--dtype=bfloat16", "--max-width=4", "--skip=many-rows")
    for path in tmp_path.glob("*/expected_*.npy"):
        bits = np.load(path).astype(ml_dtypes.bfloat16).view(np.uint16)
        np.save(path.with_name(path.name.removeprefix("expected_")), bits)
    assert command("verify", tmp_path, "--strict").exit_code == 0


@pytest.mark.parametrize("reseeded", [True, False])
@pytest.mark.exhaustive
def test_dropout_is_judged_on_its_properties(reseeded, tmp_path):
    command("export", "dropout", tmp_path, "--option", "p=0.25", "--skip=random")
    for case in json.loads((tmp_path / "manifest.json").read_text())["cases"]:
        for result in case["results"]:
            source = "dy.npy" if result["name"] == "d input 0" else "input_0.npy"
            seed = case["seed"] + (reseeded and result["name"] == "output reseeded")
            y = correct.dropout(0.25)[0](np.load(tmp_path / case["name"] / source), seed)
            np.save(tmp_path / case["name"] / result["stem"], y)
    assert ("is the same for another seed" in command("verify", tmp_path).output) != reseeded
    assert command("verify", tmp_path).exit_code == (not reseeded)


def test_an_export_in_format_1_still_opens(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(tmp_path)
    answer(tmp_path)
    assert command("verify", tmp_path).exit_code == 0
    answer(tmp_path, lambda path, x: np.save(path, x.astype(float)))
    assert command("verify", tmp_path).exit_code == 0
    shutil.copy(tmp_path / CASE / "dy.npy", tmp_path / CASE / "output.npy")
    assert command("verify", tmp_path).exit_code == 1


KERNELS = """
import numpy as np
print("compiling")
def right(x): return np.where(x > 0, x, np.expm1(x) / 2)
def right_backward(dy, x): return (dy * np.where(x > 0, 1, np.exp(x) / 2),)
"""


@pytest.mark.parametrize("where", ["kernels", "kernels.py"])
def test_check_from_a_shell(where, tmp_path, monkeypatch):
    (tmp_path / "kernels.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    arguments = ["check", "elu", f"{where}:right", "--backward", f"{where}:right_backward", *SMALL]
    done = python("-m", "refnet", *arguments, "--option", "alpha=0.5", "--json")
    assert (done.returncode, done.stderr.count("compiling")) == (0, 1)
    assert json.loads(done.stdout)["title"].endswith("forward and backward")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["tanh", "numpy:tanh"], 0, "forward only: ok"),
        (["tanh", "numpy:sin"], 1, "forward only: FAILED"),
        (["tanh", "numpy:sin", "--rtol=0.9", "--atol=2"], 1, "forward only: inconclusive"),
        (["sigmoid", "scipy.special:ndtr", "--atol=0.2"], 0, "forward only: ok"),
        (["tanh", "numpy:tanh", "--size=width=1,2", "--size=rows=2:9:2"], 0, "only: ok"),
        (["tanh", "numpy:tanh", "--size=width=wide"], 2, "should be NAME=64"),
        (
            ["tanh", "numpy:tanh", "--size=keys=2"],
            2,
            "no size 'keys'; expected some of rows, width",
        ),
        (["tanh", "numpy:tanh", "--outputs=output,lse"], 2, "tanh has output alone"),
        (["numpy:tanh", "numpy:tanh"], 2, "is not an Op"),
        (["tanh", "numpy"], 2, "should be module:function"),
        (["tanh", "numpy:pi"], 2, "'numpy' has no function 'pi'"),
        (["tanh", "absent.py:f"], 2, "FileNotFoundError"),
        (["tan", "numpy:tanh"], 2, "layer is 'tan'"),
    ],
)
def test_the_exit_status_of_check(arguments, status, message, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    done = command("check", *arguments, *SMALL)
    assert (done.exit_code, message in done.output) == (status, True)
