"""Pairing the other implementation's arrays with the outputs of the model's children."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from refnet._util.dtypes import as_dtype, is_float_type
from refnet.testing.activations.replay import INPUT, ROOT, Place
from refnet.testing.numerics.precision import is_float
from refnet.testing.numerics.tensors import is_array, to_host

CALLER = "check_activations"
INPUT_NAMES = ("input_ids", "pixel_values")  # under which a file keeps the model's input
LOGITS = "logits"  # another name for the model's own output


class Activation(NamedTuple):
    name: str  # as it was given
    # The name, and which call and which output this is if the layer has several.
    label: str
    place: Place
    array: np.ndarray


def check_names(
    theirs: Mapping[Any, Any], layers: Mapping[str, str], without_counterpart: Iterable[str]
) -> None:
    """A misspelt name must not pass as a layer that was checked."""
    lists = {name[:end] for name in layers for end, char in enumerate(name) if char == "."}
    known = {*layers, *lists, *without_counterpart, *INPUT_NAMES, LOGITS}
    for name in theirs:
        if not isinstance(name, str):
            raise TypeError(f"{CALLER}: theirs has the key {reprlib.repr(name)}; expected a name")
        if name in known:
            continue
        # A wrapper adds a prefix, and hooks on an inner module lose one.
        near = [n for n in layers if n.endswith(f".{name}") or name.endswith(f".{n}")]
        near = near or difflib.get_close_matches(name[:200], layers, n=1, cutoff=0.5)
        advice = f"did you mean {max(near, key=len)!r}? If not, " if near else ""
        raise ValueError(f"{CALLER}: the model has no layer {name[:200]!r}; {advice}leave it out")


def pair_up(
    theirs: Mapping[str, Any], layers: Mapping[str, str], ours: Mapping[Place, np.ndarray]
) -> list[Activation]:
    """Their arrays with the places of `ours`, in the order in which the model makes them."""
    calls: dict[str, dict[int, list[Place]]] = {}
    for place in ours:
        if place.part != INPUT:
            calls.setdefault(place.layer, {}).setdefault(place.call, []).append(place)
    activations: list[Activation] = []
    for name, value in theirs.items():
        layer = layers.get(name, ROOT if name == LOGITS else None)
        if layer in calls:
            activations += _of_one_layer(name, value, list(calls[layer].values()), ours)
    order = {place: position for position, place in enumerate(ours)}
    return sorted(activations, key=lambda activation: order[activation.place])


def _of_one_layer(
    name: str, value: Any, calls: list[list[Place]], ours: Mapping[Place, np.ndarray]
) -> Iterator[Activation]:
    if _is_by_call(value, len(calls), ours[calls[0][0]]):
        if len(value) != len(calls):
            got = f"{name!r} has {len(value)} outputs"
            raise ValueError(f"{CALLER}: {got}; expected {len(calls)}, one for each call")
        outputs = [(_arrays_in(name, v), call) for v, call in zip(value, calls, strict=True)]
    else:
        arrays = _arrays_in(name, value)
        # Of a module that is called several times, a hook may have kept any one output. Take it for
        # the call whose output is nearest.
        nearest = min(reversed(calls), key=lambda call: distance(arrays[0], ours[call[0]]))
        outputs = [(arrays, nearest)]

    for arrays, places in outputs:
        for array, place in zip(arrays, places, strict=False):  # theirs may add, say, a cache
            label = name or "(model)"
            label += f" (call {place.call + 1} of {len(calls)})" * (len(calls) > 1)
            label += f" (output {place.part})" * (place.part > 0)
            array = _without_repeats(array, ours[place])
            if not _fits(array, ours[place]):
                shapes = f"has shape {array.shape}; expected {ours[place].shape}"
                raise ValueError(f"{CALLER}: {label!r} {shapes}")
            yield Activation(name, label, place, _like(array, ours[place]))


def _is_by_call(value: Any, calls: int, ours: np.ndarray) -> bool:
    """A list of arrays has an entry for each call. In a file, the entries are stacked."""
    if isinstance(value, list):
        return all(is_array(v) or isinstance(v, tuple | Mapping) for v in value)
    return calls > 1 and tuple(getattr(value, "shape", ())) == (calls, *ours.shape)


def _arrays_in(name: str, value: Any) -> list[np.ndarray]:
    """The arrays that a module returned: alone, in tuples, or in transformers' ModelOutput."""

    def flattened(value: Any) -> list[Any]:
        if isinstance(value, Mapping):  # Given labels, transformers puts a loss before the logits.
            value = tuple(part for key, part in value.items() if key != "loss" or len(value) == 1)
        if not isinstance(value, tuple):
            return [value]
        return [x for part in value for x in flattened(part)]

    first, *others = flattened(value) or [None]
    return [as_array(repr(name), x) for x in (first, *(x for x in others if is_array(x)))]


def as_array(what: str, value: Any) -> np.ndarray:
    try:
        array = to_host(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{CALLER}: {what} cannot be read as an array ({error})") from error
    if array.dtype.name == "void16":  # as np.savez writes bfloat16
        return array.view(as_dtype("bfloat16"))
    if array.dtype.kind not in "biu" and not is_float_type(array.dtype):
        raise TypeError(f"{CALLER}: {what} is {reprlib.repr(value)}; expected an array of numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _without_repeats(array: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """What the whole batch shares, such as GPT-2's `wpe`, may come once for each of its rows."""
    is_shared = ours.ndim > 1 and ours.shape == (1, *array.shape[1:])
    return array[:1] if is_shared and (array == array[:1]).all() else array


def _fits(array: np.ndarray, ours: np.ndarray) -> bool:
    """Axes of size 1 do not count, since many engines have no axis for a batch of one."""
    return array.squeeze().shape == ours.squeeze().shape


def _like(array: np.ndarray, ours: np.ndarray) -> np.ndarray:
    if is_float(ours) and array.dtype.name in ("uint16", "int16"):  # NumPy's files have no bfloat16
        array = array.view(as_dtype("bfloat16"))
    return array.reshape(ours.shape)


def distance(array: np.ndarray, ours: np.ndarray) -> float:
    """The sum of the absolute differences. Another shape is further away than even NaN."""
    if not _fits(array, ours):
        return np.inf
    with np.errstate(all="ignore"):
        total = np.abs(_like(array, ours).astype(np.float64) - ours).sum()
    return float(np.nan_to_num(total, nan=np.finfo(float).max))
