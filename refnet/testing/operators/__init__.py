"""One file for each operation, which holds its `SPEC`. A new file is found without being listed."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from refnet.core.layer import Layer
from refnet.core.registry import LAYERS
from refnet.testing.operators.shared.rows import UNKNOWN_LAYER
from refnet.testing.spec import Spec


@cache
def all_specs() -> dict[str, Spec]:
    """The specs of the built-in layers, by registry name, in alphabetical order."""
    files = pkgutil.iter_modules(__path__, f"{__name__}.")
    specs = [importlib.import_module(file.name).SPEC for file in files if not file.ispkg]
    return {spec.name: spec for spec in sorted(specs, key=lambda spec: spec.name)}


def unregistered_specs() -> dict[str, Spec]:
    """The specs of what is no layer, such as an optimiser's step, unless a user's has the name."""
    specs = importlib.import_module("refnet.testing.operators.unregistered").SPECS
    return {spec.name: spec for spec in specs if spec.name not in LAYERS}


def is_op(layer: Any) -> bool:
    """Whether this is a user's `Op`, which carries a spec of its own."""
    return isinstance(getattr(layer, "_spec", None), Spec)


def spec_of(subject: Any) -> Spec:
    """The spec of a name, an Op or any other layer. A user's layer gets the defaults."""
    if isinstance(subject, str):
        return all_specs().get(subject) or unregistered_specs().get(subject) or _default(subject)
    return subject._spec if is_op(subject) else spec_of_class(type(subject))


def spec_of_class(cls: type) -> Spec:
    """The spec of the nearest built-in layer that `cls` derives from, or else the defaults."""
    by_class: dict[type, Spec] = {
        class_named(name): spec for name, spec in (all_specs() | unregistered_specs()).items()
    }
    inherited = (by_class[base] for base in cls.__mro__ if base in by_class)
    return next(inherited, None) or _default(cls.__name__)


def class_named(name: str) -> type[Layer]:
    return spec_of(name).layer_class or LAYERS[name]


def _default(name: str) -> Spec:
    return Spec(name=name, inputs=UNKNOWN_LAYER)
