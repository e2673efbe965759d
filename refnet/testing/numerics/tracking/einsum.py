"""`np.einsum` as transposes, sums and batched matrix products, as a GPU library computes it."""

import math
import string
from typing import Any

import numpy as np

from refnet.testing.numerics.tracking.duck_array import UnknownFunction, plain

Operand = tuple[Any, str]  # an array, and a letter for each of its axes


def einsum(subscripts: str, *arrays: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise UnknownFunction("np.einsum with lists of axes in place of a string")
    # NumPy checks the subscripts, here on one element of each array.
    np.einsum(subscripts, *(np.ones((1,) * np.ndim(plain(x))) for x in arrays))
    terms, output = _letters(subscripts.replace(" ", ""), arrays)

    result, *others = map(_without_repeats, arrays, terms)
    while others:
        operand, *others = others
        result = _contract(result, operand, output + "".join(letters for _, letters in others))
    return _arranged(_summed(result, output), output)


def _letters(subscripts: str, arrays: tuple[Any, ...]) -> tuple[list[str], str]:
    """Each operand's letters and the output's, with unused letters in place of the ellipses."""
    inputs, arrow, output = subscripts.partition("->")
    terms = inputs.split(",")
    hidden = [np.ndim(x) - len(t.replace("...", "")) for x, t in zip(arrays, terms, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    batch = spare[: max(hidden)]
    if not arrow:  # the output has the letters that occur once, in alphabetical order
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, output.replace("...", batch)


def _without_repeats(x: Any, letters: str) -> Operand:
    """A letter that occurs twice in one operand picks a diagonal, which NumPy puts last."""
    for letter in letters:
        while letters.count(letter) > 1:
            first, last = letters.index(letter), letters.rindex(letter)
            x = np.diagonal(x, 0, first, last)
            letters = letters[:first] + letters[first + 1 : last] + letters[last + 1 :] + letter
    return x, letters


def _summed(operand: Operand, kept: str) -> Operand:
    x, letters = operand
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in kept)
    return (np.sum(x, axes) if axes else x), "".join(c for c in letters if c in kept)


def _arranged(operand: Operand, order: str) -> Any:
    x, letters = operand
    return np.transpose(x, [letters.index(letter) for letter in order])


def _contract(a: Operand, b: Operand, needed: str) -> Operand:
    """The product of two operands, summed over the letters that are not needed later."""
    a, b = _summed(a, b[1] + needed), _summed(b, a[1] + needed)
    batch = "".join(c for c in a[1] if c in b[1] and c in needed)
    inner = "".join(c for c in a[1] if c in b[1] and c not in needed)
    rows = "".join(c for c in a[1] if c not in b[1])
    cols = "".join(c for c in b[1] if c not in a[1])
    sizes: dict[str, int] = {}
    for x, letters in (a, b):
        for letter, size in zip(letters, np.shape(x), strict=True):
            (sizes[letter],) = np.broadcast_shapes(size, sizes.get(letter, 1))

    def folded(operand: Operand, *groups: str) -> Any:
        order = "".join(groups)
        x = np.broadcast_to(_arranged(operand, order), [sizes[c] for c in order])
        return np.reshape(x, [math.prod(sizes[c] for c in group) for group in groups])

    left, right = folded(a, batch, rows, inner), folded(b, batch, inner, cols)
    letters = batch + rows + cols
    return np.reshape(left @ right if inner else left * right, [sizes[c] for c in letters]), letters
