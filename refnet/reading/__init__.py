"""NumPy and CUDA source, laid out for reading."""

import inspect
from typing import Any

from refnet.core.layer import Layer
from refnet.core.registry import LAYERS
from refnet.cuda.twins import TWINS
from refnet.reading.built_in import FOLDERS, built_in_names, list_built_in
from refnet.reading.listing import Listing
from refnet.reading.users import list_layer, list_pair


def side_by_side(
    name: Any, *functions: str, kernels: str | None = None, everything: bool = False
) -> Listing:
    """A layer's NumPy and CUDA source in two columns: all of it, or only the named `functions`.

    A function comes with the kernels that it launches and the device functions that those call.
    The tuned kernels' deeper helpers are only named, unless you ask for `everything`.

    `name` is a layer, its class or its registry name, or an operation such as "matmul". It may also
    be either function of a pair that `refnet.cuda.implements` has made, or a layer that runs such
    pairs. A composite layer is written once, and has one column.

    `kernels` is "plain" or "tuned". By default it is "plain", unless only the tuned file has what
    is named. A pair of your own has one twin, which is shown for both.
    """
    if kernels not in (None, *FOLDERS):
        raise ValueError(f"side_by_side: kernels is {kernels!r}; expected 'plain' or 'tuned'")
    for function in functions:
        if not isinstance(function, str):
            raise TypeError(f"side_by_side: got {function!r}; expected a function's name")

    built_in = built_in_names()
    if inspect.isfunction(name):
        folder, _, operation = (name.__module__ or "").rpartition(".")
        if name in TWINS or folder != "refnet.cpu" or operation not in built_in:
            return list_pair(name, functions)
        name, functions = operation, (name.__name__, *functions)
    elif isinstance(name, Layer) or (isinstance(name, type) and issubclass(name, Layer)):
        cls = name if isinstance(name, type) else type(name)
        ours = [known for known in built_in if LAYERS.get(known) is cls]
        if not ours:
            return list_layer(name, functions)
        name = ours[0]
    elif not isinstance(name, str):
        expected = "a layer, its name, or a function that refnet.cuda.implements has paired"
        raise TypeError(f"side_by_side: name is a {type(name).__name__}; expected {expected}")
    elif name in LAYERS and not LAYERS[name].__module__.startswith("refnet."):
        return list_layer(LAYERS[name], functions)

    if name not in built_in:
        expected = f"one of {', '.join(sorted({*built_in, *LAYERS}))}"
        raise ValueError(f"side_by_side: name is {name!r}; expected {expected}")
    return list_built_in(name, functions, kernels, everything)
