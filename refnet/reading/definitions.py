"""The definitions in refnet's files, and what each uses. They are read as text, without Numba."""

import ast
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent  # Files are named from here, as "refnet/cpu/relu.py".

# What is not in these folders, such as refnet/cuda/runtime, is plumbing and is never shown.
MATHS = ("refnet/cpu", "refnet/cuda", "refnet/cuda/tuned", "refnet/cuda/tuned/device")
GRID = "refnet/cuda/grid.py"  # It is plumbing too, but for its device functions.


@dataclass(frozen=True, order=True)
class Definition:
    """A function, a class or a constant."""

    file: str
    line: int
    name: str
    code: str = field(compare=False)
    uses: Callable[[], Iterable["Definition"]] = field(compare=False, default=tuple)

    @property
    def is_constant(self) -> bool:
        return self.name.isupper() and not self.code.startswith(("def ", "class ", "@"))

    @property
    def is_device_code(self) -> bool:
        """Whether it is a device function, or makes one."""
        marks = ("@device_function", "device=True")
        return not self.is_kernel and any(mark in self.code for mark in marks)

    @property
    def is_kernel(self) -> bool:
        """Whether it is a kernel, or makes one."""
        return self.code.count("cuda.jit") > self.code.count("device=True")


def reachable(
    roots: Iterable[Definition], follow: Callable[[Definition, Definition], bool] | None = None
) -> list[Definition]:
    """The roots, what they use, and so on. `follow(user, used)` may rule a step out."""
    found = list(dict.fromkeys(roots))
    for user in found:  # The list grows as the loop runs.
        for used in user.uses():
            if used not in found and (follow is None or follow(user, used)):
                found.append(used)
    return found


class SourceFile:
    def __init__(self, file: str) -> None:
        text = (ROOT / file).read_text("utf-8")
        self.file, self.lines, self._body = file, text.splitlines(), ast.parse(text).body
        self.imports = {
            alias.asname or alias.name: (file_of(node.module or ""), alias.name)
            for node in self._body
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        self.definitions = {
            name: self._definition(name, node) for node in self._body for name in _names_of(node)
        }
        self.methods = {
            method.name: self._definition(method.name, method)
            for node in self._body
            if isinstance(node, ast.ClassDef)
            for method in node.body
            if isinstance(method, ast.FunctionDef)
        }
        # A tuned kernel stands inside the function that makes it, and is shown with that function.
        self.makers = {
            inner.name: self.definitions[node.name]
            for node in self._body
            if isinstance(node, ast.FunctionDef)
            for inner in node.body
            if isinstance(inner, ast.FunctionDef)
        }

    def _definition(self, name: str, node: ast.stmt) -> Definition:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        code = textwrap.dedent("\n".join(self.lines[first - 1 : node.end_lineno]))
        return Definition(self.file, first, name, code, cache(partial(self._used_by, node)))

    def _used_by(self, node: ast.stmt) -> list[Definition]:
        found = (
            self.definitions.get(name) or find(*self.imports[name])
            for name in dict.fromkeys(_global_names(node))
            if name in self.definitions or name in self.imports
        )
        return [definition for definition in found if definition]


@cache
def read(file: str) -> SourceFile:
    return SourceFile(file)


def file_of(module: str) -> str:
    return module.replace(".", "/") + ".py"


def find(file: str, name: str) -> Definition | None:
    """A definition of refnet's, unless it is plumbing or a type's other name."""
    if file.rpartition("/")[0] not in MATHS or not (ROOT / file).exists():
        return None
    found = read(file).definitions.get(name)
    return None if found and file == GRID and not found.is_device_code else found


def _names_of(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else []
    names = (part for target in targets for part in ast.walk(target))
    return [name.id for name in names if isinstance(name, ast.Name) and name.id.isupper()]


def _global_names(node: ast.stmt) -> Iterator[str]:
    """The names that a definition reads and does not bind. Those in annotations do not count."""
    parts = list(ast.walk(node))
    annotations = [getattr(part, key, None) for part in parts for key in ("annotation", "returns")]
    in_annotations = {part for top in annotations if top for part in ast.walk(top)}
    names = [part for part in parts if isinstance(part, ast.Name) and part not in in_annotations]
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    bound |= {part.arg for part in parts if isinstance(part, ast.arg)}
    return (name.id for name in names if name.id not in bound)
