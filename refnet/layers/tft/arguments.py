"""Checking the model's six inputs. Each has the name of the option that says what it must hold."""

from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.checks import complaint
from refnet.layers.intake import as_numbers, check_labels

AXES = {"past": ("batch", "history"), "future": ("batch", "horizon"), "static": ("batch",)}


class Inputs(NamedTuple):
    """The arguments of a forward pass, or their shapes, or their gradients."""

    past_numeric: Any = None
    past_categorical: Any = None
    future_numeric: Any = None
    future_categorical: Any = None
    static_numeric: Any = None
    static_categorical: Any = None


def bind(model: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> Inputs:
    try:
        return Inputs(*inputs, **named)
    except TypeError:
        came = f"are {len(inputs)} by position and {list(named)} by name"
        expected = f"each of {', '.join(Inputs._fields)} at most once"
        raise TypeError(complaint(model, "the inputs", came, expected)) from None


def count_passed(inputs: tuple[Any, ...], named: dict[str, Any]) -> int:
    """How many arguments the call would have had, with all of them by position."""
    return max([len(inputs), *(1 + Inputs._fields.index(name) for name in named)])


def take(model: Any, given: Inputs) -> tuple[Inputs, int]:
    """The inputs, and the length of the history.

    Numbers go to the back end, and codes stay on the host, where each has its own range checked.
    Absent past or future numbers become an array of no variables, which still has the other sizes.
    """
    present = {name: value for name, value in given._asdict().items() if value is not None}
    x = {name: as_numbers(model, name, value, model.backend) for name, value in present.items()}
    batch, history, horizon = sizes(model, Inputs(**{name: x[name].shape for name in x}))
    for name, value in present.items():
        if name.endswith("numeric"):
            x[name] = model.take_input(value, name)
        else:
            x[name] = check_labels(model, name, x[name], getattr(model, name))
    for name, steps in (("past_numeric", history), ("future_numeric", horizon)):
        if name not in x:
            x[name] = model.backend.zeros((batch, steps, 0), model.dtype)
    return Inputs(**x), history


def sizes(model: Any, shapes: Inputs) -> tuple[int, int, int]:
    """The batch, history and horizon. The first input to have each settles it for the rest."""
    known = {} if model.horizon is None else {"horizon": model.horizon}
    for name, shape in shapes._asdict().items():
        option = getattr(model, name)
        if (shape is not None) != bool(option):
            came, wanted = ("is missing", "an array") if option else ("was given", "None")
            expected = f"{wanted}, since the model has {name}={option}"
            raise ValueError(complaint(model, name, came, expected))
        if shape is not None:
            axes = AXES[name.partition("_")[0]]
            variables = len(option) if name.endswith("categorical") else option
            shape = checks.matching(model, name, shape, *(known.get(a, a) for a in axes), variables)
            known |= zip(axes, shape[:-1], strict=True)
    return known["batch"], known.get("history", 0), known["horizon"]
