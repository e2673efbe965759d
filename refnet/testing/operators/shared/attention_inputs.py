"""Attention's sizes and hard inputs. Most of these put a chosen pattern into the scores."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.random import Generator

from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.cases.sweep import CASE_WORK, affordable
from refnet.testing.sizes import Rule, Sizes

MASKS = ("boolean-mask", "float-mask")

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
# From normally distributed q, k and v, and the scale of the scores, to the inputs of a case.
Values = Callable[[Generator, np.ndarray, np.ndarray, np.ndarray, float], Arrays]


def _work(s: Sizes, budget: float) -> float:
    widths = s["features"] + s["values"]
    scores = s["queries"] * s["keys"] * (1 + widths / 256)
    return s["batch"] * s["heads"] * (scores + (s["queries"] + s["keys"]) * widths / 2)


def _size_rules(request: CaseRequest) -> Mapping[str, Rule]:
    rules: dict[str, Rule] = {}
    if not request.wants("rank") and "heads" not in request.sizes:
        rules["heads"] = 1
    if not request.wants("unequal"):
        rules["queries"] = lambda queries, keys: queries == keys
        rules["values"] = lambda values, features: values == features
    return rules


def _window(request: CaseRequest) -> Iterator[tuple[int, Sequence[str]]]:
    """Unless the queries are aligned to the last key, the later keys need queries to see them."""
    if window := request.option("window"):
        yield window, ["keys"] if request.option("query_offset") == "end" else ["keys", "queries"]


def _with_heavy_ends(
    rng: Generator, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float
) -> Arrays:
    """The first and last queries give much of their weight to the first and last keys.

    Otherwise one key among thousands could be left out, and change less than rounding does.
    """
    length = np.sqrt(k.shape[-1]) + 3
    for end in (0, -1) if k.shape[-2] > 16 else ():
        direction = k[..., end, :] / np.linalg.norm(k[..., end, :], axis=-1, keepdims=True)
        k[..., end, :] = length * direction
        q[..., end, :] = np.log(k.shape[-2]) / (length * scale) * direction
    return q, k, v


def _shifted(shift: float) -> Values:
    """Every score is about shift * sqrt(features)."""
    return lambda rng, q, k, v, scale: (1 + q / 16, shift + k, v)


def _scores(pattern: Callable[[np.ndarray], np.ndarray], signs: tuple[float, ...] = (1,)) -> Values:
    """Add pattern(t) to the scores, where t runs from 0 at the first key to 1 at the last.

    The queries take turns at multiplying it by each of `signs`.
    """

    def values(rng: Generator, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> Arrays:
        q[..., -1] = 4 * np.resize(signs, q.shape[-2])[::-1]
        k[..., -1] = pattern(np.linspace(0, 1, k.shape[-2])) / (4 * scale)
        return q, k, v

    return values


def _extreme(late: float) -> Values:
    """Scores of -120,000, which overflow float16 and lie below a mask's finite fill value.

    The scores of the later half of the keys are multiplied by `late`. Only the last sequence of
    the batch gets these, since their rounding errors make its tolerances very wide.
    """

    def values(rng: Generator, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> Arrays:
        q[-1], k[-1] = 0, 0
        q[-1, ..., 0], k[-1, ..., 0] = 300, -min(400 / abs(scale), 60_000)
        k[-1, ..., k.shape[-2] // 2 :, 0] *= late
        return q, k, v

    return values


def _with_nan(rng: Generator, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> Arrays:
    v[-1, ..., -1, 0] = np.nan
    return q, k, v


HARD_VALUES: list[tuple[str, Values]] = [
    ("overflow", _shifted(200)),
    ("negative", _shifted(-200)),
    ("one-hot", _scores(lambda at: 64.0 * (at == 1) - 64.0 * (at == 0), signs=(1, -1))),
    ("constant", lambda rng, q, k, v, scale: (0 * q, k, v)),
    ("padding", _scores(lambda at: np.full_like(at, -9))),
    ("rising", _scores(lambda at: 8 * at, signs=(1, -1))),
    ("rising", _scores(lambda at: 300 * at, signs=(1, -1, 0.25))),
    ("rising", _scores(lambda at: 200.0 * (at > 0.9), signs=(1, -1))),
    ("wide-range", lambda rng, q, k, v, scale: (3 * q, 3 * k, v)),
    ("offset", _extreme(late=1)),
    ("offset", _extreme(late=-1)),
    ("offset", _extreme(late=0.75)),  # scores that are clamped, or saturate, become equal
    ("large-sum", lambda rng, q, k, v, scale: (q / 4, k, 8000 + 1000 * v)),
    ("nan", _with_nan),
]


def _masks(rng: Generator, lead: tuple[int, ...], queries: int, keys: int) -> Iterator[np.ndarray]:
    """Masks of booleans, which broadcast in each of the usual ways."""
    batch = (lead[0], *[1] * (len(lead) - 1))
    yield rng.random((*lead, queries, keys)) < 0.7
    yield rng.random((queries, keys)) < 0.3
    # Padding on the right, and on the left, where it hides a kernel's first tiles.
    padding = np.arange(keys) < rng.integers(1, keys // 2 + 2, (*batch, 1, 1))
    yield padding
    yield padding[..., ::-1]
    blind = rng.random((*batch, queries, keys)) < 0.7
    blind[..., ::3, :] = False  # These queries see no key.
    yield blind


def _with_values(request: CaseRequest, case: CaseInputs, values: Values) -> CaseInputs:
    q, k, v = (case.rng.normal(size=x.shape) for x in case.inputs)
    scale = request.option("scale") or q.shape[-1] ** -0.5
    return case._replace(inputs=values(case.rng, q, k, v, scale))


def _near(time: int, features: int, **others: int) -> Sizes:
    return {"keys": time, "queries": time, "features": features, "values": features} | others


def _scores_and_variants(request: CaseRequest) -> Iterator[CaseInputs]:
    yield from request.draw("random", *map(_near, (2, 31, 64, 65, 257), (3, 16, 64, 8, 128)))
    # With fewer queries than keys, a causal mask would hide the later keys from all of them.
    yield from request.draw(
        "sizes", *filter(None, [affordable(request, _near(1025, 8, batch=1), 2 * CASE_WORK)])
    )
    for time in (3, 33, 128):
        yield from request.draw("unequal", _near(time, 8, queries=time // 2 + 1, values=7))
        yield from request.draw("rank", _near(time, 8, heads=3))

    sizes = [*map(_near, (2, 3, 33, 128, 259), (1, 16, 16, 16, 8))]
    sizes += [_near(35, 8, queries=70), _near(150, 8, queries=5)] * request.wants("unequal")
    for key, (kind, values) in enumerate(HARD_VALUES):
        yield from (_with_values(request, c, values) for c in request.draw(kind, *sizes, key=key))
    for case in (
        request.draw("long-sum", _near(4099, 8, queries=3)) if request.wants("unequal") else ()
    ):
        yield _with_values(request, case, lambda rng, q, k, v, scale: (q / 16, k, 1 + v / 8))

    lengths = ((3, 3), (33, 33), (70, 150))
    for case in request.draw("grouped", *(_near(n, 16, queries=m, heads=6) for m, n in lengths)):
        q, k, v = case.inputs
        divisors = [n for n in range(1, q.shape[1]) if q.shape[1] % n == 0]
        for n in sorted({*divisors[:2], *divisors[-1:]}):
            yield case._replace(inputs=(q, k[:, :n], v[:, :n]))
    for kind in MASKS:
        yield from request.draw(kind, *(_near(n, 16, queries=m, heads=3) for m, n in lengths))


def _with_heads_and_mask(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    sizes = case.sizes
    request.check_fits(case.kind, *(sizes[name] for name in ("batch", "heads", "queries", "keys")))
    q, k, v = (
        _with_values(request, case, _with_heavy_ends) if case.kind == "sizes" else case
    ).inputs
    is_unequal = sizes["queries"] != sizes["keys"] or sizes["features"] != sizes["values"]
    tags = case.tags + ("unequal",) * is_unequal
    # There is an axis of heads if there are several, or if the user has named that size.
    if "heads" not in request.sizes:
        q, k, v = (x if sizes["heads"] > 1 else x[:, 0] for x in (q, k, v))
        tags += ("rank",) * (sizes["heads"] > 1)
    if case.kind not in MASKS:  # If some cases have a mask, the others have None in its place.
        yield case._replace(inputs=(q, k, v, *[None] * any(map(request.wants, MASKS))), tags=tags)
        return
    for mask in _masks(case.rng, q.shape[:-2], q.shape[-2], k.shape[-2]):
        if case.kind == "float-mask":
            mask = np.where(mask, case.rng.normal(0, 2, mask.shape), -np.inf)
        yield case._replace(inputs=(q, k, v, mask), tags=tags)


ATTENTION = Inputs(
    "batch heads queries features, batch heads keys features, batch heads keys values",
    largest={
        "batch": 513,
        "heads": 129,
        "queries": 8193,
        "keys": 32_769,
        "features": 256,
        "values": 256,
    },
    usual={"batch": 2, "heads": 1},
    widths=["keys", "queries"],
    rules=_size_rules,
    work=_work,
    constants=_window,
    extra=_scores_and_variants,
    finish=_with_heads_and_mask,
)
