"""Files of CUDA C++ with host code, through nvcc and the host's compiler. Neither needs a GPU."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from tempfile import TemporaryDirectory

from refnet.compiler.architectures import Architecture, Resources
from refnet.compiler.assembler_log import resources_in
from refnet.compiler.availability import has_nvvm
from refnet.compiler.cuda_cpp.nvrtc import HEADERS, CompileError
from refnet.compiler.disk_cache import cached

SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")

# nvcc or the host's compiler reads these, so they are part of what a build depends on.
_VARIABLES = (
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
    *("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH"),
)

# How the headers and the functions of other libraries begin.
_LIBRARIES = {
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "cufft": "cuFFT",
    "curand": "cuRAND",
    "cusolver": "cuSOLVER",
    "cusparse": "cuSPARSE",
    "cutensor": "cuTENSOR",
    "nccl": "NCCL",
    "npp": "NPP",
    "nvjpeg": "nvJPEG",
    "nvml": "NVML",
    "nvrtc": "NVRTC",
    "nvtx": "NVTX",
    "nvToolsExt": "NVTX",
    **dict.fromkeys(("torch/", "ATen/", "c10/", "pybind11/"), "PyTorch"),
}


class MissingHeaderError(CompileError):
    def __init__(self, header: str) -> None:
        super().__init__(f"{header} is a header of {library_of(header)}, which the emulator lacks")
        self.header = header


def library_of(name: str) -> str | None:
    """The library that has a header or a function, if it is not CUDA's runtime."""
    if re.match("cu[A-Z]", name):
        return "CUDA's driver API"
    return next((title for start, title in _LIBRARIES.items() if name.startswith(start)), None)


def why_no_nvcc() -> str | None:
    """What is missing and how to install it, or None."""
    if sys.platform != "linux":
        return "CUDA C++ with host code needs Linux. On Windows, use WSL"
    if not has_nvvm() or not _nvcc():
        return (
            "CUDA C++ with host code needs nvcc, which is not installed. "
            'In a checkout of refnet, with Python 3.11 to 3.14, run: pip install ".[nvcc]"'
        )
    if not shutil.which("g++"):
        return (
            "nvcc needs a C++ compiler for the host, and there is no g++. "
            "Install it, as with: sudo apt install g++"
        )
    return None


@cache
def _nvcc() -> str | None:
    from cuda.pathfinder import find_nvidia_binary_utility

    return find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")


def compile_object(
    source: Path, flags: Sequence[str], arch: Architecture, folder: Path = Path()
) -> bytes:
    """An object file for a shared library, with line numbers. It holds its PTX as plain text.

    The compiler runs in `folder`, from which any relative path in the flags starts.
    """
    host_flags = f"-fPIC,-g1,-idirafter,{HEADERS / 'missing_from_wheels'}"
    own = ["--compile", "-Xfatbin=-compress=false", f"-Xcompiler={host_flags}"]
    return _compile(source.absolute(), [*own, *flags], arch, folder)


def compile_text(
    text: bytes, flags: Sequence[str], arch: Architecture, headers: Mapping[str, bytes] = {}
) -> str:
    """With --ptx or --preprocess. `headers` are more that the text may include, by their names."""
    own = ["-Xcompiler", f"-idirafter,{HEADERS / 'missing_from_wheels'}"]
    source = Path("refnet_source.cu")
    made = {source.name: text, **headers}
    try:
        return _compile(source, [*own, *flags], arch, Path(), made).decode(errors="replace")
    except CompileError as error:  # The last line would name a file that is gone.
        error.args = (re.sub(r"\s*\d+ errors? detected in the compilation of .*", "", str(error)),)
        raise


def _compile(
    source: Path, flags: list[str], arch: Architecture, folder: Path, made: Mapping[str, bytes] = {}
) -> bytes:
    """A result is kept until the command, a compiler, the source or a header of it changes.

    `made` has files that are written for this command alone, of which the source is then one.
    """
    if reason := why_no_nvcc():
        raise RuntimeError(reason)
    command = [
        str(_nvcc()),
        f"--gpu-architecture=compute_{arch.cc[0]}{arch.cc[1]}",
        *("--generate-line-info", "--extended-lambda", "--expt-relaxed-constexpr"),
        *flags,
    ]

    def build() -> bytes:
        with TemporaryDirectory() as scratch:
            output, rule = Path(scratch, "output"), Path(scratch, "dependencies")
            for name, contents in made.items():
                Path(scratch, "made", name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, "made", name).write_bytes(contents)
            inputs = [f"-I{scratch}/made", f"{scratch}/made/{source}"] if made else [str(source)]
            listing = ["-MD", "-MF", str(rule)]
            if "--preprocess" in flags:  # nvcc then refuses these, which the host's compiler takes.
                listing = [f"-Xcompiler={','.join(listing)}"]
            _run([*command, *inputs, *listing, "-o", str(output)], folder)
            files = _prerequisites(os.fsdecode(rule.read_bytes()), folder)
            files = [file for file in files if not file.startswith(scratch)]
            return json.dumps([files, _digest(files)]).encode() + b"\n" + output.read_bytes()

    def is_current(stored: bytes) -> bool:
        files, digest = json.loads(stored.partition(b"\n")[0])
        return _digest(files) == digest

    key = _key(command, str(source), made, str(folder.absolute()), _digest([str(source)]))
    return cached(f"nvcc/{key}", build, is_current).partition(b"\n")[2]


def resources(ptx: str, kernel: str, cc: tuple[int, int]) -> Resources:
    """What one kernel needs on a GPU. The assembler leaves the module's other kernels alone."""

    def build() -> bytes:
        with TemporaryDirectory() as folder:
            (source := Path(folder, "module.ptx")).write_text(ptx, "utf-8")
            flags = [
                "--cubin",
                f"-arch=sm_{cc[0]}{cc[1]}",
                "--resource-usage",
                f"--entries={kernel}",
            ]
            return _run([str(_nvcc()), *flags, str(source), "-o", f"{source}.cubin"]).encode()

    return resources_in(cached(f"nvcc/{_key(ptx, kernel, cc)}", build).decode())


def link(objects: Sequence[bytes], c_source: str, flags: Sequence[str] = ()) -> bytes:
    """A shared library. As in an executable, its own symbols come before any other library's."""

    def build() -> bytes:
        with TemporaryDirectory() as folder:
            (source := Path(folder, "source.c")).write_text(c_source)
            inputs = [*_written(objects, folder), "-xc", str(source), "-xnone", *flags]
            _run(["g++", "-shared", "-fPIC", "-Wl,-Bsymbolic", *inputs, "-o", f"{source}.so"])
            return Path(f"{source}.so").read_bytes()

    digests = [hashlib.sha256(contents).hexdigest() for contents in objects]
    return cached(f"nvcc/{_key(digests, c_source, flags)}", build)


def undefined_symbols(objects: Sequence[bytes]) -> list[str]:
    """Those that some object uses and none defines."""
    with TemporaryDirectory() as folder:
        listing = _run(["nm", "--portability", "--extern-only", *_written(objects, folder)])
    symbols = re.findall(r"(?m)^(\S+) (\w)\b", listing)
    defined = {name for name, kind in symbols if kind not in "Uwv"}
    return sorted({name for name, kind in symbols if kind == "U"} - defined)


def _written(objects: Sequence[bytes], folder: str) -> list[str]:
    files = [Path(folder, f"{number}.o") for number in range(len(objects))]
    for file, contents in zip(files, objects, strict=True):
        file.write_bytes(contents)
    return list(map(str, files))


def _run(command: list[str], folder: Path | None = None) -> str:
    """Give all that the command prints."""
    result = subprocess.run(command, cwd=folder, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    output = result.stdout.decode(errors="replace").strip()
    if not result.returncode:
        return output
    missing = re.search(r"fatal error: (\S+): No such file", output)
    if missing and library_of(missing[1]) and ".." not in missing[1]:
        raise MissingHeaderError(missing[1])
    if nested := re.search(r"(?m)^(.+)\((\d+)\): error: kernel launch from __device__", output):
        place = f"{nested[1]}:{nested[2]}"
        raise CompileError(f"{place} needs launches from the device, which the emulator lacks")
    raise CompileError(output)


def _prerequisites(rule: str, folder: Path) -> list[str]:
    """The files after the colon in a rule for make, where a backslash escapes a space."""
    names = re.findall(r"(?:\\ |\S)+", rule.partition(": ")[2].replace("\\\n", " "))
    return [os.path.abspath(folder / name.replace("\\ ", " ")) for name in names]


def _digest(files: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for file in map(Path, files):
        digest.update(hashlib.sha256(file.read_bytes()).digest() if file.is_file() else b"missing")
    return digest.hexdigest()


def _key(*parts: object) -> str:
    settings = [os.environ.get(name) for name in _VARIABLES]
    return hashlib.sha256(repr((parts, settings, _versions())).encode()).hexdigest()[:32]


@cache
def _versions() -> list[str]:
    return [_run([compiler, "--version"]) for compiler in (str(_nvcc()), "g++")]
