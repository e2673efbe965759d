"""A program that was written against a release keeps working.

released_surface.json holds what docs/reference.md showed at the last release: the names in its
modules, and the methods and attributes of their classes. It also holds the command line. An entry
is changed only with an upgrade step in CHANGELOG.md. At a release, add whatever is new with
`python -m tests.test_public_surface`.
"""

import dataclasses
import importlib
import inspect
import json
import re
import runpy
from functools import reduce
from pathlib import Path

import pytest
import typer

import refnet
from refnet.cli import app
from tests.helpers import ROOT

PINNED = Path(__file__).with_name("released_surface.json")
RELEASED = json.loads(PINNED.read_text("utf-8"))
REFERENCE = "".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/reference/*.md")))
DOCUMENTED = re.findall(r"\.\. (?:auto)?module:: (\S+)", REFERENCE)


def parameters_of(value):
    """Each parameter as [name, kind, default], or None for what is not a function or a class."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return None
    if not value.__module__.startswith("refnet.") or is_exception(value):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else spelled(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def is_exception(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def spelled(default):
    return "a function" if inspect.isfunction(default) else repr(default)


def options_of(command):
    """Each argument and flag as [spelling, is required, default]."""
    return [
        [p.opts[0] if p.param_type_name == "option" else p.name, p.required, str(p.default)]
        for p in command.params
    ]


def look_up(path):
    module, _, names = path.partition(":")
    return reduce(attribute_or_field, names.split("."), importlib.import_module(module))


def attribute_or_field(owner, name):
    is_field = dataclasses.is_dataclass(owner) and name in owner.__dataclass_fields__
    return None if is_field else getattr(owner, name)


def what_breaks(released, current):
    """The calls that the released parameters allow and the current ones do not."""
    by_position = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")

    def is_kept(position, name, kind, default):
        """A parameter that was required may gain a default."""
        candidates = current[position:][:1] if kind in by_position else current
        return any(now[:2] == [name, kind] and default in (None, now[2]) for now in candidates)

    faults = [
        f"{parameter[0]} is gone, or has moved, or has another default"
        for position, parameter in enumerate(released)
        if not is_kept(position, *parameter)
    ]
    known = {name for name, _, _ in released}
    return faults + [
        f"{name} is new and has no default"
        for name, kind, default in current
        if name not in known and default is None and not kind.startswith("VAR_")
    ]


@pytest.mark.parametrize("module", RELEASED["modules"])
def test_every_released_name_still_takes_its_arguments(module):
    exported = importlib.import_module(module).__all__
    faults = []
    for name, released in RELEASED["modules"][module].items():
        assert name.partition(".")[0] in exported
        value = look_up(f"{module}:{name}")
        if released is not None:
            faults += [f"{name}: {fault}" for fault in what_breaks(released, parameters_of(value))]
    assert faults == []


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_every_released_command_still_takes_its_flags(name):
    released = RELEASED["commands"][name]
    current = options_of(typer.main.get_command(app).commands[name])
    # What was required may gain a default, but nothing else may become required.
    was_required = {flag for flag, required, _ in released if required}
    kept = [
        [flag, True, "None"] if flag in was_required else [flag, *rest] for flag, *rest in current
    ]
    assert [option for option in kept if option in released] == released
    assert {flag for flag, required, _ in current if required} <= was_required


def test_every_released_layer_keeps_its_registry_name():
    assert {name: refnet.LAYERS[name].__name__ for name in RELEASED["layers"]} == RELEASED["layers"]


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda x, axis=1, *, seed=0, new=None: None, False),
        (lambda x, axis=1, new=None, *, seed=0: None, False),
        (lambda x, new=None, axis=1, *, seed=0: None, True),
        (lambda x=0, axis=1, *, seed=0: None, False),
        (lambda x, axis, *, seed=0: None, True),
        (lambda x, axis=2, *, seed=0: None, True),
        (lambda x, dim=1, *, seed=0: None, True),
        (lambda x, axis=1: None, True),
        (lambda x, axis=1, *, seed=0, new: None, True),
    ],
)
def test_a_breaking_change_is_noticed(changed, breaks):
    def released(x, axis=1, *, seed=0):
        pass

    released.__module__ = changed.__module__ = "refnet.example"
    assert bool(what_breaks(parameters_of(released), parameters_of(changed))) == breaks


def test_the_pinned_modules_are_those_of_the_reference():
    assert set(RELEASED["modules"]) <= set(DOCUMENTED)


def test_the_reference_lists_each_name_of_the_top_package_once():
    listed = re.findall(r"\.\. auto(?:class|function):: (\w+)", REFERENCE)
    assert sorted([*listed, "LAYERS", "cuda"]) == sorted(refnet.__all__)


def members_of(cls):
    """Those that the reference shows. What a layer inherits unchanged is shown under Layer."""
    options = runpy.run_path(str(ROOT / "docs" / "conf.py"))["autodoc_default_options"]
    hidden = options["exclude-members"].split(", ")
    bases = [base for base in (refnet.Layer, tuple) if base is not cls]
    return [
        name
        for name in dir(cls)
        if not name.startswith("_") and name not in hidden
        if not any(getattr(cls, name) is getattr(base, name, object()) for base in bases)
    ]


def current_surface():
    modules = {name: {} for name in DOCUMENTED}
    for module, entries in modules.items():
        for name in importlib.import_module(module).__all__:
            value = look_up(f"{module}:{name}")
            entries[name] = parameters_of(value)
            if inspect.isclass(value) and entries[name] is not None:
                entries |= {
                    f"{name}.{m}": parameters_of(getattr(value, m)) for m in members_of(value)
                }
    commands = typer.main.get_command(app).commands
    return {
        "modules": modules,
        "commands": {name: options_of(command) for name, command in commands.items()},
        "layers": {name: cls.__name__ for name, cls in refnet.LAYERS.items()},
    }


def merged(released, current):
    if not isinstance(current, dict):
        return released
    return current | {key: merged(value, current[key]) for key, value in released.items()}


def as_text(value):
    """JSON with a line for each name."""
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{\n" + ",\n".join(f'"{key}": {as_text(item)}' for key, item in value.items()) + "\n}"


if __name__ == "__main__":
    PINNED.write_text(as_text(merged(RELEASED, current_surface())) + "\n", "utf-8")
