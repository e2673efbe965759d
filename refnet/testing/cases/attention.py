"""Attention's sizes and hard inputs. Most of these put a chosen pattern into the scores."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.random import Generator

from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.cases.rows import MANY_ROWS, MATRIX_SIDES, ordinary
from refnet.testing.sizes import Rule, Size, Sizes, SizeSpec

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
# From normally distributed q, k and v, and the scale of the scores, to the inputs of a case.
Values = Callable[[Generator, np.ndarray, np.ndarray, np.ndarray, float], Arrays]


def _measure(case: CaseInputs) -> Sizes:
    q, _, v, *_ = case.inputs
    batch, heads, queries, features = q.shape if q.ndim == 4 else (len(q), 1, *q.shape[1:])
    sizes = (batch, heads, queries, v.shape[-2], features, v.shape[-1])
    return dict(zip(SIZES.sizes, sizes, strict=True))


def _work(s: Sizes) -> float:
    widths = s["features"] + s["values"]
    scores = s["queries"] * s["keys"] * (1 + widths / 256)
    return s["batch"] * s["heads"] * (scores + (s["queries"] + s["keys"]) * widths / 2)


def _implied_rules(request: CaseRequest) -> Mapping[str, Rule | None]:
    rules: dict[str, Rule | None] = {}
    if not request.wants("rank") and "heads" not in request.sizes:
        rules["heads"] = 1
    if not request.wants("unequal"):
        rules["queries"] = lambda queries, keys: queries == keys
        rules["values"] = lambda values, features: values == features
    return rules


SIZES = SizeSpec(
    {
        "batch": Size(513, usual=2),
        "heads": Size(129, usual=1),
        "queries": Size(4097, is_width=True),
        "keys": Size(8193, is_width=True),
        "features": Size(256),
        "values": Size(256),
    },
    _measure,
    _work,
    # Enough for 1,025 queries and as many keys. With fewer queries, a causal mask would hide
    # the later keys from all of them.
    max_work=1_200_000,
    main_pair=("queries", "keys"),
    implied_rules=_implied_rules,
)


def _random(rng: Generator, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> Arrays:
    return q, k, v


def _ordinary(rng: Generator, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> Arrays:
    """The first and last queries give much of their weight to the first and last keys.

    Otherwise one key among thousands could be left out, and change less than rounding does.
    """
    q, length = ordinary(rng, q.shape), np.sqrt(k.shape[-1]) + 3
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


def attention_cases(request: CaseRequest) -> Iterator[CaseInputs]:
    # If some cases have a mask, the others have None in its place.
    no_mask = (None,) * (request.wants("boolean-mask") or request.wants("float-mask"))

    def case(kind: str, values: Values, sizes: Sizes) -> CaseInputs:
        batch, heads, queries, keys, features, width = (sizes[name] for name in SIZES.sizes)
        # There is an axis of heads if there are several, or if the user has named that size.
        lead = (batch, heads) if heads > 1 or "heads" in request.sizes else (batch,)
        request.check_fits(kind, *lead, max(queries, features, width), max(keys, features, width))
        rng = request.rng(kind, sizes)
        shapes = (queries, features), (keys, features), (keys, width)
        q, k, v = (rng.normal(size=(*lead, *shape)) for shape in shapes)
        inputs = values(rng, q, k, v, request.option("scale") or features**-0.5)
        tags = ["unequal"] * (queries != keys or features != width)
        tags += ["rank"] * (heads > 1 and "heads" not in request.sizes)
        return CaseInputs(kind, max(queries, keys), (*inputs, *no_mask), tags=tuple(tags))

    def near(time: int, features: int, **others: int) -> Sizes:
        lengths = {"keys": time, "queries": time, "features": features, "values": features}
        return request.fit(**lengths | {"batch": 2, "heads": 1} | others)

    def with_groups(whole: CaseInputs) -> Iterator[CaseInputs]:
        q, k, v, *mask = whole.inputs
        heads = q.shape[1] if q.ndim == 4 else 1
        divisors = [n for n in range(1, heads) if heads % n == 0]
        for n in sorted({*divisors[:2], *divisors[-1:]}):
            yield whole._replace(inputs=(q, k[:, :n], v[:, :n], *mask))

    def with_masks(plain: CaseInputs) -> Iterator[CaseInputs]:
        q, k, v, _ = plain.inputs
        rng = request.rng(plain.kind, q.shape, k.shape)
        for mask in _masks(rng, q.shape[:-2], q.shape[-2], k.shape[-2]):
            if plain.kind == "float-mask":
                mask = np.where(mask, rng.normal(0, 2, mask.shape), -np.inf)
            yield plain._replace(inputs=(q, k, v, mask))

    times = [*MATRIX_SIDES, 2, 513]
    for time, features in zip(times, [4, 1, 16, 33, 64, 8, 32, 128, 3, 16], strict=True):
        yield case("random", _random, near(time, features))
    for time in (3, 33, 128):
        yield case("unequal", _random, near(time, 8, queries=time // 2 + 1, values=7))
        yield case("strided", _random, near(time, 8))
        yield case("rank", _random, near(time, 8, heads=3))
    for kind, values in HARD_VALUES:
        for time, features in ((2, 1), (3, 16), (33, 16), (128, 16), (259, 8)):
            yield case(kind, values, near(time, features))
        for queries, keys in ((70, 35), (5, 150)) if request.wants("unequal") else ():
            yield case(kind, values, near(keys, 8, queries=queries))
    if request.wants("unequal"):
        long_sum = near(4099, 8, queries=3)
        yield case("long-sum", lambda rng, q, k, v, scale: (q / 16, k, 1 + v / 8), long_sum)
    many = near(2, 2, batch=MANY_ROWS)
    if request.wants("many-rows") and many["batch"] > 2**16 and _work(many) < 2 * SIZES.max_work:
        yield case("many-rows", _random, many)
    for queries, keys in ((3, 3), (33, 33), (70, 150)):
        sizes = near(keys, 16, queries=queries, heads=6)
        if request.wants("grouped"):
            yield from with_groups(case("grouped", _random, sizes))
        for kind in filter(request.wants, ("boolean-mask", "float-mask")):
            yield from with_masks(case(kind, _random, near(keys, 16, queries=queries, heads=3)))
    if window := request.option("window"):  # The lengths above may all be shorter than it.
        for keys in (window + 1, 2 * window + 3):
            sizes = near(keys, 8, batch=1)
            if _work(sizes) > SIZES.max_work and request.option("query_offset") == "end":
                sizes = near(keys, 8, batch=1, queries=3)
            if _work(sizes) <= SIZES.max_work:
                yield case("constant", lambda rng, q, k, v, scale: (0 * q, k, v), sizes)
    for sizes in request.sweep():
        yield case("sizes", _ordinary, sizes)
