"""The line of source of each instruction, with the lines of the calls that led to it.

LLVM knows those calls, but its PTX gives only the innermost line. So each location gets a number of
its own in place of its line, and in the PTX that number is replaced by all that it stands for:

    in LLVM's IR    !41 = !DILocation(line: 7, scope: !5, inlinedAt: !40)
    in LLVM's PTX   .loc 1 100000041 1
    in the end      .loc 3 20 40
                    .loc 3 7 41, function_name inlined, inlined_at 3 20 40

The three numbers of `.loc` are a file, a line and a column. Numba records no columns, so here the
column keeps apart two locations on one line, such as those of a function that is called twice.
"""

import re
from itertools import pairwise

_FIRST_NUMBER = 10**8  # beyond any true line, which LLVM still gives for the start of a function

_NODE = re.compile(r"(?m)^!(\d+) = (?:distinct )?!DI(\w+)\((.*)\)$")
_FIELD = re.compile(r'(\w+): !?("[^"]*"|\w+)')
_LINE = re.compile(r"(?m)^(!(\d+) = (?:distinct )?!DILocation\(line: )[1-9]\d*")
# Such arithmetic prepares what follows it, so it is counted with the next line.
_ARITHMETIC_WITH_NO_LINE = re.compile(
    r"\t\.loc\t\d+ 0 .*\n((?:(?:\t(?!ld\.(?!param)|st\.|atom|ba?r|\.loc|@)|\$L__tmp).*\n)*)"
    r"(\t\.loc\t\d+ [1-9].*\n)"
)


class SourceLines:
    def __init__(self, ir: str) -> None:
        self.numbered_ir = _LINE.sub(
            lambda node: f"{node[1]}{_FIRST_NUMBER + int(node[2])}", _with_lines_of_moved_loads(ir)
        )
        self._nodes = {
            number: {"kind": kind, **dict(_FIELD.findall(fields))}
            for number, kind, fields in _NODE.findall(ir)
        }

    def restore(self, ptx: str) -> str:
        """PTX that was made from `numbered_ir`, with its true lines."""
        ptx = re.sub(r"(?m)^\s*\.file\s.*", "", ptx)
        ptx = _ARITHMETIC_WITH_NO_LINE.sub(r"\2\1", ptx)
        ptx = re.sub(r"(?m)^\t\.loc\t\d+ (\d+) .*", lambda loc: self._directives(int(loc[1])), ptx)
        files = (
            f'.file {number} "{_path(node)}"\n'
            for number, node in self._nodes.items()
            if node["kind"] == "File"
        )
        return f"{ptx}\n{''.join(files)}"

    def _directives(self, line: int) -> str:
        if line == 0:  # LLVM has merged instructions from several lines.
            return "\t.loc 0 0 0"
        places = self._places(str(line - _FIRST_NUMBER))
        directives = [f"\t.loc {place}" for place in places[:1]]
        for caller, place in pairwise(places):
            directives.append(f"\t.loc {place}, function_name inlined, inlined_at {caller}")
        return "\n".join(directives)

    def _places(self, number: str) -> list[str]:
        """The file, line and column of each call that led to a location, and then its own."""
        places: list[str] = []
        while node := self._nodes.get(number):
            scope = self._nodes[node["scope"]]
            # Numba's built-in target calls a kernel from a wrapper, which is named by its symbol.
            if not (places and scope.get("name", "").startswith('"_Z')):
                places.insert(0, f"{scope['file']} {node['line']} {number}")
            number = node.get("inlinedAt", "")
        return places


def _with_lines_of_moved_loads(ir: str) -> str:
    """A load loses its line as it is moved out of a loop. Give it the line that uses its value."""

    def with_line(load: re.Match[str]) -> str:
        values = [load[1]]
        for value in values:  # The list grows, if a use is itself a value with no line.
            for use in re.finditer(rf"(?m)^  (?:(%\S+) = )?.*{re.escape(value)}(?![\w.$]).*", ir):
                if location := re.search(r", !dbg !\d+", use[0]):
                    return load[0] + location[0]
                if use[1] and use[1] not in values:
                    values.append(use[1])
        return load[0]

    return re.sub(r"(?m)^  (%\S+) = load (?!.*!dbg).*", with_line, ir)


def _path(file: dict[str, str]) -> str:
    """LLVM escapes a byte in hexadecimal, and PTX in octal."""
    parts = (file[field].strip('"') for field in ("directory", "filename"))
    return re.sub(
        r"\\(?:\\|([0-9A-F]{2}))",
        lambda escape: f"\\{int(escape[1], 16):03o}" if escape[1] else escape[0],
        "/".join(filter(None, parts)),
    )
