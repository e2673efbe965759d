"""Cases for the layers that are built on matrix products, or on a table."""

from collections.abc import Iterator

import numpy as np

from refnet.testing.cases.brief import Brief, Draft, from_axis
from refnet.testing.cases.rows import FEW_WIDTHS, MANY_ROWS, SOME_WIDTHS

SIDES = [1, 8, 31, 33, 64, 65, 129, 257]  # of a matrix, around the sizes of its tiles


def linear(brief: Brief) -> Iterator[Draft]:
    fan_in, fan_out, axis = map(brief.option, ("in_features", "out_features", "axis"))

    def draft(kind: str, x: np.ndarray, outputs: int) -> Draft:
        sizes = {"in_features": x.shape[-1], "out_features": outputs}
        return Draft(kind, max(sizes.values()), (from_axis(x, axis),), sizes)

    for kind, rng, x in brief.rows("one-hot", "integers", "constant", "long-sum", width=fan_in):
        shape = (fan_out or min(x.shape[-1], 5), x.shape[-1])
        if kind in ("integers", "long-sum"):
            weight = rng.choice([1.0, 2.0] if kind == "integers" else [0.5], shape)
            yield draft(kind, x, shape[0])._replace(params={"weight": weight})
        else:
            yield draft(kind, x, shape[0])
    for side in SIDES:
        x = brief.rng("square", side).normal(size=(side, fan_in or side))
        yield draft("random", x, fan_out or side)
    x = brief.rng("long-sum").normal(size=(4096, fan_in or 8))
    if axis != 0 and max(x.shape[1], fan_out or 0) <= 256:
        yield draft("long-sum", x, fan_out or 8)._replace(dy=1.0)


def embedding(brief: Brief) -> Iterator[Draft]:
    given_entries, given_dim = brief.option("num_embeddings"), brief.option("embedding_dim")

    def draft(kind: str, shape: tuple[int, ...], entries: int, dim: int) -> Draft:
        entries, dim = given_entries or entries, given_dim or dim
        indices = brief.rng(kind, shape, dim).permutation(np.prod(shape)) % min(entries, 999)
        sizes = {"num_embeddings": entries, "embedding_dim": dim}
        return Draft(kind, dim, (entries - 1 - indices.reshape(shape),), sizes)

    for dim in [given_dim] if given_dim else [1, *SOME_WIDTHS]:
        yield draft("random", (5,), 7, dim)
        yield draft("repeats", (9,), 2, dim)
    yield draft("strided", (4, 3), 12, 3)
    yield draft("rank", (2, 3, 2), 12, 3)
    if (given_dim or 0) <= 16:
        yield draft("long-sum", (4096,), 1, 3)._replace(dy=1.0)
        yield draft("many-rows", (MANY_ROWS,), MANY_ROWS, 3)


def attention(brief: Brief) -> Iterator[Draft]:
    def draft(
        kind: str, lead: tuple[int, ...], time: int, features: int, shift: float = 0
    ) -> Draft:
        q, k, v = brief.rng(kind, time, features).normal(size=(3, *lead, time, features))
        if shift:  # every score is about shift * sqrt(features)
            q, k = 1 + q / 16, shift + k
        if kind == "unequal":
            q, v = q[:, : time // 2 + 1], v[..., :-1]
        return Draft(kind, time, (q, k, v))

    for time, features in zip([*SIDES, 2, 513], [4, 1, 16, 33, 64, 8, 32, 128, 3, 16], strict=True):
        yield draft("random", (2,), time, features)
    for time in (3, 33, 128):
        yield draft("overflow", (2,), time, 16, shift=200)
        yield draft("negative", (2,), time, 16, shift=-200)
        yield draft("unequal", (2,), time, 8)
        yield draft("strided", (2,), time, 8)
        yield draft("rank", (2, 3), time, 8)
    yield draft("many-rows", (MANY_ROWS,), 2, 2)


def lstm(brief: Brief) -> Iterator[Draft]:
    def draft(kind: str, batch: int, steps: int, hidden: int, scale: float = 1) -> Draft:
        hidden = brief.option("hidden_size") or hidden
        features = brief.option("input_size") or hidden % 7 + 1
        rng = brief.rng(kind, batch, steps, hidden)
        x, (h, c) = rng.normal(size=(batch, steps, features)), rng.normal(size=(2, batch, hidden))
        sizes = {"input_size": features, "hidden_size": hidden}
        return Draft(kind, hidden, (scale * x, np.tanh(h), c), sizes)

    for hidden, steps in zip(SIDES, [1, 33, 2, 3, 4, 5, 2, 2], strict=True):
        yield draft("random", 3, steps, hidden)
    for hidden in FEW_WIDTHS[:2]:
        yield draft("tails", 2, 3, hidden, scale=10)
        yield draft("overflow", 2, 3, hidden, scale=200)
        yield draft("strided", 2, 3, hidden)
    if not brief.options.keys() & {"input_size", "hidden_size"}:
        yield draft("many-rows", MANY_ROWS, 1, 1)
