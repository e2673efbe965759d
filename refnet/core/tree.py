"""A layer's descendants by their dotted names, found once and kept until they change.

Children are ordinary attributes, so a tree can change in two ways. Assigning to an attribute of any
layer calls `invalidate_trees`. Changing a list or a dict in place tells nobody, so each tree keeps
a copy of the contents of its lists and dicts, and compares them before it is used again.
"""

from operator import is_
from typing import Any

CONTAINERS = (list, tuple, dict)

# A new object for each change and not a count, so that a copied tree is never taken as current.
_version = object()


def invalidate_trees() -> None:
    global _version
    _version = object()


class Tree:
    def __init__(self, attributes: dict[str, Any], layer_class: type) -> None:
        self._version, self._layer_class = _version, layer_class
        self._contents: list[tuple[Any, list[Any]]] = []
        self.layers: dict[str, Any] = {}  # each parent before its children, without the root
        self.ties: list[list[str]] | None = None  # the root's tied names, once it has found them
        for name, value in attributes.items():
            self._visit(name, value)
        # A layer that stands in several places goes by the first of its names.
        self.name_by_id = {id(layer): name for name, layer in reversed(self.layers.items())}

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, self._layer_class):
            self.layers[name] = value
            members = self.layers[name]._attributes().items()
        elif isinstance(value, CONTAINERS):
            if not isinstance(value, tuple):
                self._contents.append((value, _contents_of(value)))
            members = value.items() if isinstance(value, dict) else enumerate(value)
        else:
            return
        for key, member in members:
            self._visit(f"{name}.{key}" if name and key != "" else f"{name}{key}", member)

    def is_current(self) -> bool:
        for container, before in self._contents:
            now = _contents_of(container)
            if len(now) != len(before) or not all(map(is_, now, before)):
                return False
        return self._version is _version


def _contents_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
