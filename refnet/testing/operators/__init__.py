"""One file for each operation, which holds its `SPEC`. A new file is found without being listed."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from refnet.core.layer import Layer
from refnet.core.registry import LAYERS
from refnet.testing.spec import Spec


@cache
def all_specs() -> dict[str, Spec]:
    """The specs of the built-in layers, by registry name, in alphabetical order."""
    files = pkgutil.iter_modules(__path__, f"{__name__}.")
    specs = [importlib.import_module(file.name).SPEC for file in files if not file.ispkg]
    return {spec.name: spec for spec in sorted(specs, key=lambda spec: spec.name)}


def optimizer_specs() -> dict[str, Spec]:
    """The specs of the optimisers' steps and of clipping, unless a user's layer has the name."""
    specs = importlib.import_module("refnet.testing.operators.optimizers").SPECS
    return {name: spec for name, spec in specs.items() if name not in LAYERS}


def is_op(layer: Any) -> bool:
    """Whether this is a user's `Op`, which carries a spec of its own."""
    return isinstance(getattr(layer, "_spec", None), Spec)


def spec_named(name: Any) -> Spec:
    """The spec of an Op, or of a layer in the registry. A user's layer gets the defaults."""
    if is_op(name):
        return name._spec
    return all_specs().get(name) or optimizer_specs().get(name) or Spec(name=name)


def class_named(name: str) -> type[Layer]:
    return spec_named(name).formula or LAYERS[name]


def spec_of(layer: Any) -> Spec:
    return layer._spec if is_op(layer) else spec_of_class(type(layer))


def spec_of_class(cls: type) -> Spec:
    """The spec of the nearest built-in layer that `cls` derives from, or else the defaults."""
    by_class: dict[type, Spec] = {LAYERS[name]: spec for name, spec in all_specs().items()}
    by_class |= {spec.formula: spec for spec in optimizer_specs().values() if spec.formula}
    inherited = (by_class[base] for base in cls.__mro__ if base in by_class)
    return next(inherited, None) or Spec(name=cls.__name__)
