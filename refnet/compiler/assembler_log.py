"""Reading what a kernel needs from the log of NVIDIA's assembler, ptxas."""

import re

from refnet.compiler.architectures import Resources


def resources_in(log: str) -> Resources:
    figures = (r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes smem")
    return Resources(*(largest(figure, log) for figure in figures))


def largest(pattern: str, log: str) -> int:
    return max(map(int, re.findall(pattern, log)), default=0)
