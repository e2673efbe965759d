"""Finding a user's function or Op from its name on the command line."""

import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path
from typing import Any

from refnet.cli.terminal import fail
from refnet.core.registry import LAYERS
from refnet.testing import Op

WHERE = "module:function, or file.py:function."


class Finder:
    """A file runs once, though it may hold the Op and both functions."""

    def __init__(self) -> None:
        self._namespace_of = cache(_namespace_of)

    def value(self, name: str, kind: str) -> Any:
        where, _, variable = name.rpartition(":")
        if not where or not variable:
            fail(f"{name!r} should be module:{kind}, or file.py:{kind}")
        try:
            namespace = self._namespace_of(where)
        except (Exception, SystemExit) as error:
            fail(f"loading {where!r} raised {error!r}")
        if variable not in namespace:
            fail(f"{where!r} has no {kind} {variable!r}")
        return namespace[variable]

    def function(self, name: str) -> Any:
        if not callable(found := self.value(name, "function")):
            where, _, function = name.rpartition(":")
            fail(f"{where!r} has no function {function!r}")
        return found

    def layer(self, name: str) -> Any:
        """A name in the registry as it is, or the Op that `file.py:name` stands for."""
        if ":" not in name or name in LAYERS:
            return name
        if not isinstance(op := self.function(name), Op):
            fail(f"{name!r} is not an Op; make one with refnet.testing.Op(reference, shapes)")
        return op


def _namespace_of(where: str) -> dict[str, Any]:
    """As with `python file.py` and `python -m module`, the code can import what lies beside it."""
    if where.endswith(".py"):
        sys.path.insert(0, str(Path(where).resolve().parent))
        spec: Any = importlib.util.spec_from_file_location(Path(where).stem, where)
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(spec.name, module)  # dataclasses and JIT compilers look it up
        spec.loader.exec_module(module)
        return vars(module)
    sys.path.insert(0, str(Path.cwd()))
    return vars(importlib.import_module(where))
