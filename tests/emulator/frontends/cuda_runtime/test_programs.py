"""`refnet run program.cu`. Most tests share one build of the sources in programs/."""

import re
import shutil
from pathlib import Path

import pytest

from refnet.compiler.architectures import architecture
from refnet.compiler.cuda_cpp import nvcc
from refnet.compiler.cuda_cpp.nvrtc import CompileError
from tests.helpers import command, python

PROGRAMS = Path(__file__).with_name("programs")
SOURCES = [PROGRAMS / name for name in ("main.cpp", "correct.cu", "mistakes.cu")]


def run(*arguments, options=()):
    flags = "-I", PROGRAMS / "include", "-DSTATUS=7"
    return python("-m", "refnet", "run", *flags, *options, *SOURCES, *arguments)


@pytest.mark.nvcc
@pytest.mark.thorough
def test_a_correct_program_has_its_own_output_and_status():
    result = run("correct", "--help", "a b", "x.cu", "-DY")
    assert result.stdout == "[--help][a b][x.cu][-DY] 7\nbefore waiting\nfrom the device\n3\n"
    assert result.returncode == 7
    notice, *refusals = result.stderr.splitlines()
    assert "not on a GPU" in notice
    assert [" is refused: " in line for line in refusals] == [True, True]


@pytest.mark.nvcc
@pytest.mark.thorough
def test_every_mistake_is_found_at_its_line():
    result = run("mistakes", options=["--keep-going"])
    lines = enumerate((PROGRAMS / "mistakes.cu").read_text().splitlines(), 1)
    expected = {number: line.partition("  // ")[2] for number, line in lines if "  // " in line}
    findings = re.findall(r"(?m)^- .*?mistakes\.cu:(\d+) `.*?`(.*)", result.stderr)
    assert sorted(int(number) for number, _ in findings) == list(expected), result.stderr
    for number, message in findings:
        assert expected[int(number)] in re.sub("`.*?`", "", message)
    assert result.returncode == 1


@pytest.mark.nvcc
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("choice", "status", "words"),
    [
        ("mistakes", 1, "kernel unwritten: .*mistakes.cu:12"),
        ("device pointer", 1, r"main.cpp:19 .* the host uses the device memory from .*main.cpp:16"),
        ("graph", 2, "main.cpp:20 .* cudaGraphCreate is in a part of CUDA that the emulator lacks"),
        ("cublas", 2, "cublasCreate_v2 is in cuBLAS"),
        ("virtual", 2, "kernel construct: .*Shape::sides.* has no virtual functions"),
    ],
)
def test_a_program_is_stopped_with_one_line(choice, status, words):
    result = run(choice)
    _, error = result.stderr.splitlines()
    assert re.search(words, error)
    assert (result.returncode, result.stdout) == (status, " 7\n")


@pytest.mark.nvcc
@pytest.mark.thorough
def test_a_profile_follows_the_programs_output():
    output = run("correct", options=["--profile"]).stdout
    assert re.search(r"from the device\n3\n.*correct.cu:18.*A100.*add<int>", output, re.DOTALL)


@pytest.mark.nvcc
def test_a_build_is_kept_until_a_header_or_a_flag_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("REFNET_CACHE_DIR", str(tmp_path / "cache"))
    (folder := tmp_path / "a folder").mkdir()
    (source := folder / "a.c").write_text('#include "a.h"\nchar text[] = TEXT;')
    builds, real_run = [], nvcc._run
    monkeypatch.setattr(nvcc, "_run", lambda *call: builds.append(call[0]) or real_run(*call))

    def build(header, *flags):
        (folder / "a.h").write_text(header)
        contents = nvcc.compile_object(source, flags, architecture())
        return re.search(rb"<<\w+>>", contents)[0], sum("-MD" in words for words in builds)

    assert build('#define TEXT "<<one>>"') == build('#define TEXT "<<one>>"') == (b"<<one>>", 1)
    assert build('#define TEXT "<<two>>"') == (b"<<two>>", 2)
    assert build('#define TEXT "<<two>>"', "-DX") == (b"<<two>>", 3)
    with pytest.raises(CompileError, match=r"^cusparse_x\.h is a header of cuSPARSE, which the"):
        build("#include <cusparse_x.h>")


@pytest.mark.nvcc
def test_a_launch_from_the_device_is_refused_in_one_line(tmp_path):
    (source := tmp_path / "a.cu").write_text("\n__global__ void nest() { nest<<<1, 1>>>(); }")
    with pytest.raises(CompileError, match=r"^\S+a\.cu:2 needs launches from the device, which"):
        nvcc.compile_object(source, [], architecture())


@pytest.mark.parametrize("missing", ["nvcc", "g++"])
def test_a_missing_compiler_is_named(missing, monkeypatch):
    monkeypatch.setattr(nvcc.sys, "platform", "linux")
    monkeypatch.setattr(nvcc, "has_nvvm", lambda: True)
    monkeypatch.setattr(nvcc, "_nvcc", lambda: None if missing == "nvcc" else "nvcc")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    result = command("run", SOURCES[1])
    advice = {"nvcc": 'pip install ".[nvcc]"', "g++": "apt install g++"}[missing]
    assert result.exit_code == 2 and advice in result.output


def test_flags_of_cpp_are_refused_for_python():
    assert "-I and -D are for" in command("run", "-DX", __file__).output
