"""Kernels in a file that has host code too, whose libraries may not be installed.

A file often includes cuBLAS or PyTorch for its host code alone. Then other headers stand in for the
missing ones, and the host code is cut from the preprocessed text before it is compiled.
"""

import importlib.util
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from refnet.compiler.architectures import Architecture
from refnet.compiler.cuda_cpp import nvcc
from refnet.compiler.cuda_cpp.nvrtc import CompileError
from refnet.emulator.ptx.source_lines import is_the_compilers

# Files count on a library's header to include these.
_STAND_IN = "".join(
    f"#include <{header}>\n"
    for header in ("cuda_fp16.h", "cuda_bf16.h", "cassert", "cfloat", "cstdint", "cstdio", "limits")
).encode()
_PYTORCH_NAME = re.compile(
    r"\b(?:(?:torch|at|c10|py|pybind11)::|namespace (?:torch|at)\b|(?:TORCH|AT|C10|PYBIND11)_)\w*"
)

# The preprocessor says where its lines came from, as in `# 12 "common.h" 2`.
_FILES_PART = re.compile(r'^# \d+ "(.*)".*\n(?:(?!# \d).*\n)*+', re.MULTILINE)
_NOT_CODE = re.compile(
    r"""^\s*?#.*|R"(\w*)\((?s:.*?)\)\1"|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.\w*)'""", re.MULTILINE
)
_FOR_THE_DEVICE = re.compile(r"\(\((device|global|constant|shared|managed)\)\)")
_NAMESPACE = re.compile(r"\s*((inline\s+)?namespace\b[\w\s:]*|extern\s*)")
_END_OF_SIGNATURE = re.compile(r"[)}]\s*((const|noexcept)\s*)*(->[^{}=]*)?$")
# These end in a parenthesis too: `struct alignas(16)`, and `struct A : decltype(b)`.
_STRUCT = re.compile(r"\b(struct|class|union|enum)\s+(__attribute__|alignas|[^()]*[^:()]:(?!:))")


def compile_kernels(source: bytes, flags: list[str], arch: Architecture) -> str:
    """The PTX. It raises a CompileError that names the library if device code needs one."""
    try:
        return nvcc.compile_text(source, ["--ptx", *flags], arch)
    except nvcc.MissingHeaderError as error:
        text, missing = _preprocess(source, flags, arch, [error.header])
    try:
        device_code = without_host_code(text, missing).encode()
        return nvcc.compile_text(device_code, ["--ptx", "-Xcompiler=-fpreprocessed", *flags], arch)
    except CompileError as error:
        quoted = "\n".join(re.findall(r"(?m): error: .*\n.*", str(error)))
        if not (needed := _library_in(quoted, missing)):
            raise CompileError(f"{error}\nThis was without {', '.join(missing)}.") from None
    if needed == "PyTorch" and (torch := importlib.util.find_spec("torch")) and torch.origin:
        include = Path(torch.origin).with_name("include")
        folders = (include, include / "torch/csrc/api/include", sysconfig.get_path("include"))
        return nvcc.compile_text(source, ["--ptx", *flags, *(f"-I{f}" for f in folders)], arch)
    raise CompileError(
        f"its device code uses {needed}; give that library's headers in include_dirs"
    )


def _preprocess(
    source: bytes, flags: list[str], arch: Architecture, missing: list[str]
) -> tuple[str, list[str]]:
    """The preprocessor stops at the first missing header, so they are learnt one at a time."""
    try:
        stand_ins = dict.fromkeys(missing, _STAND_IN)
        return nvcc.compile_text(source, ["--preprocess", *flags], arch, stand_ins), missing
    except nvcc.MissingHeaderError as error:
        if error.header in missing:
            raise
        return _preprocess(source, flags, arch, [*missing, error.header])


def _library_in(code: str, missing: list[str]) -> str | None:
    """The first of the missing headers' libraries that the code names something of."""
    named = {nvcc.library_of(word.lower()) for word in re.findall(r"\w+", code)}
    named |= {"PyTorch"} if _PYTORCH_NAME.search(code) else set()
    return next((library for library in map(nvcc.library_of, missing) if library in named), None)


def without_host_code(text: str, missing: list[str]) -> str:
    """Drop the host's declarations that use a missing library, and its functions' bodies.

    What takes a body's place throws an exception. Device code may not, so if it does call that
    function, the compiler says so.
    """
    code = _FILES_PART.sub(
        lambda part: _blank(part) if is_the_compilers(part[1]) else part[0], text
    )
    code = _NOT_CODE.sub(_blank, code)
    kept, position = [], 0
    for start, body, end in _declarations(code):
        head = code[start:body]
        if _FOR_THE_DEVICE.search(head):
            continue
        if _library_in(head, missing):
            kept += [text[position:start], _only_lines(text[start:end])]
        elif body < end and not re.search(r"\bconst(expr|eval)\b", head):
            kept += [text[position:body], "{ throw 0; }", _only_lines(text[body:end])]
        else:
            continue
        position = end
    return "".join(kept) + text[position:]


def _declarations(code: str) -> Iterator[tuple[int, int, int]]:
    """Where each starts, where its body does if it is a function, and where it ends."""
    start, body, depth = 0, None, 0
    for token in re.finditer(r"[{}();]", code):
        if token[0] == "{" and not depth:
            head = code[start : token.start()].strip()
            if _NAMESPACE.fullmatch(head):
                start = token.end()
                continue
            if _END_OF_SIGNATURE.search(head) and not _STRUCT.search(head):
                body = token.start()
        depth += (token[0] in "{(") - (token[0] in "})")
        if depth < 0:  # the end of a namespace
            start, depth = token.end(), 0
        elif not depth and (token[0] == ";" or body is not None):
            first = token.end() - len(code[start : token.end()].lstrip())
            yield first, body or token.end(), token.end()
            start, body = token.end(), None


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _only_lines(text: str) -> str:
    """The line breaks and the preprocessor's marks, so that later lines keep their numbers."""
    return re.sub(r"(?m)^(?!# \d).*", "", text)
