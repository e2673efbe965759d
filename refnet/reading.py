"""The library's own source, laid out for reading. Kernels are read as text, without Numba."""

import ast
import html
import inspect
import textwrap
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from pathlib import Path

from refnet.core.registry import LAYERS
from refnet.core.tape import play_backward

PACKAGE = Path(__file__).parent
SIDES = ("cpu", "cuda/tuned")
MATRIX_PRODUCTS = ("implicit_gemm", "tensor_core_matmul")  # NumPy's version of both is `@`.


@dataclass(frozen=True, repr=False)
class Listing:
    """Columns of code. It is highlighted in a notebook, and plain when printed."""

    headings: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]  # A row's cells start on the same line.

    def __repr__(self) -> str:
        lines = [
            line
            for row in (self.headings, *self.rows)
            for line in zip_longest(*(f"{code}\n".split("\n") for code in row), fillvalue="")
        ]
        width = max(len(line[0]) for line in lines)
        return "\n".join(" │ ".join([left.ljust(width), *rest]).rstrip() for left, *rest in lines)

    def _repr_html_(self) -> str:
        from pygments import highlight
        from pygments.formatters import HtmlFormatter
        from pygments.lexers import PythonLexer

        # Notebooks centre or right-align tables, and some have a dark background.
        look = "text-align:left; vertical-align:top; background:#f8f8f8; color:#000"
        wrapped = "white-space:pre-wrap; word-break:normal; overflow-wrap:anywhere; margin:0; "
        wrapped += "background:none; color:#000; font-family:monospace; font-size:12px"
        formatter = HtmlFormatter(noclasses=True, nobackground=True, prestyles=wrapped)

        def tr(tag: str, cells: list[str]) -> str:
            tags = (f'<{tag} align="left" style="{look}">{cell}</{tag}>' for cell in cells)
            return f"<tr>{''.join(tags)}</tr>"

        rows = [tr("th", [html.escape(heading) for heading in self.headings])]
        rows += [tr("td", [highlight(c, PythonLexer(), formatter) for c in r]) for r in self.rows]
        return f'<table style="width:100%; table-layout:fixed">{"".join(rows)}</table>'


def side_by_side(name: str, *functions: str) -> Listing:
    """A layer's NumPy and CUDA source in two columns: all of it, or only the named `functions`.

    `name` is a layer's registry name, or an operation such as "matmul". A composite layer is
    written once, and has one column. So have "implicit_gemm" and "tensor_core_matmul".
    """
    paths = _files_of(name)
    sources = [path.read_text("utf-8") for path in paths]
    headings = tuple(f"refnet/{path.relative_to(PACKAGE).as_posix()}" for path in paths)
    definitions = [_definitions(source) for source in sources]
    if not functions:
        shared = [f for f in definitions[0] if all(f in other for other in definitions)]
        public = [f for f in shared if not f.startswith("_")] if len(paths) > 1 else []
        columns = [_split_at(source, public) for source in sources]
        return Listing(headings, tuple(zip(*columns, strict=True)))

    if len(paths) == 1 and name in LAYERS:  # A composite's default backward pass is the tape's.
        definitions[0].setdefault("backward", inspect.getsource(play_backward).rstrip())
    known = list(dict.fromkeys(function for found in definitions for function in found))
    for function in functions:
        if function not in known:
            expected = f"one of {', '.join(known)}"
            raise ValueError(f"side_by_side: {name} has no {function!r}; expected {expected}")
    row = ("\n\n\n".join(found[f] for f in functions if f in found) for found in definitions)
    return Listing(headings, (tuple(row),))


def _files_of(name: str) -> list[Path]:
    # An operation has a file on both sides. A file on one side alone holds helpers.
    numpy, cuda = ({path.stem for path in PACKAGE.glob(f"{side}/[a-z]*.py")} for side in SIDES)
    files = {stem: f"{stem}.py" for stem in (*(numpy & cuda), *MATRIX_PRODUCTS)}
    for layer, cls in LAYERS.items():
        if cls.__module__.startswith("refnet."):
            files[layer] = Path(inspect.getfile(cls)).name
    if name not in files:
        expected = f"one of {', '.join(sorted(files))}"
        raise ValueError(f"side_by_side: name is {name!r}; expected {expected}")
    twins = [PACKAGE / side / files[name] for side in SIDES]
    return [path for path in twins if path.exists()] or [Path(inspect.getfile(LAYERS[name]))]


def _definitions(source: str) -> dict[str, str]:
    """The code of each function and method, by name."""
    lines, top = source.splitlines(), ast.parse(source).body
    nodes = [n for node in top for n in (node.body if isinstance(node, ast.ClassDef) else [node])]
    return {
        node.name: textwrap.dedent("\n".join(lines[_first_line(node) : node.end_lineno]))
        for node in nodes
        if isinstance(node, ast.FunctionDef)
    }


def _split_at(source: str, functions: list[str]) -> list[str]:
    """The file in parts, with a new one at each of these functions."""
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    starts = [_first_line(node) for node in nodes if node.name in functions]
    lines = source.splitlines()
    return ["\n".join(lines[a:b]).strip() for a, b in pairwise([0, *starts, len(lines)])]


def _first_line(node: ast.FunctionDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]) - 1
