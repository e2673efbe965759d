"""The kinds of case. Each is aimed at a fault that people have really made."""

from typing import NamedTuple


class Kind(NamedTuple):
    when: str  # completes "It fails when ..."
    question: str  # the usual cause


KINDS = {
    "random": Kind("the input is ordinary", "is the formula right, and the options?"),
    "one-hot": Kind(
        "one element is far the largest", "is the first or the last element of a row left out?"
    ),
    "integers": Kind("small integers are summed", "is an element left out, or counted twice?"),
    "constant": Kind(
        "a row is constant", "is something divided by its spread, or summed with too few digits?"
    ),
    "padding": Kind(
        "a row lies away from 0 and does not fill its tile", "are the padding lanes counted?"
    ),
    "large-mean": Kind("the mean is large", "is the variance taken as E[x²] − E[x]²?"),
    "tiny": Kind("the values are tiny", "is eps outside the root, left out, or another number?"),
    "overflow": Kind(
        "the values are large",
        "does exp overflow, for want of the shift by the maximum or in a branch not taken?",
    ),
    "negative": Kind("a row is far below 0", "does the maximum start at 0, and not at -inf?"),
    "positive": Kind("a row is far above 0", "does the minimum start at 0, and not at inf?"),
    "offset": Kind(
        "all of a row is huge",
        "is log(sum) added to the maximum, which rounds it away, or the row scaled before the "
        "maximum is subtracted?",
    ),
    "wide-range": Kind(
        "a row spans a wide range",
        "is a probability that has underflowed, or been clamped, put through log?",
    ),
    "masked": Kind(
        "a stretch of a row is -inf",
        "is -inf - (-inf) taken in a tile, or a thread's share, that is wholly masked?",
    ),
    "masked-row": Kind("a whole row is -inf", "does that row spoil the others?"),
    "nan": Kind("the input holds NaN", "does max drop NaN in some places and keep it in others?"),
    "ties": Kind("extremes are tied", "does every tie take the whole gradient?"),
    "kink": Kind("an input is exactly at a kink", "is 0 divided by 0 there?"),
    "tails": Kind("the output flattens out", "is an approximation used beyond its range?"),
    "large-sum": Kind("a sum is large", "is it accumulated, or kept, in half precision?"),
    "long-sum": Kind("a sum is long", "is it accumulated, or kept, in half precision?"),
    "many-rows": Kind(
        "there are over 65,535 rows", "does an index wrap at 16 bits, or are rows on grid y or z?"
    ),
    "huge": Kind("there are over 2³¹ elements", "does an offset wrap at 32 bits?"),
    "strided": Kind(
        "the input is not contiguous",
        'are its strides ignored? If it takes only contiguous arrays, skip "strided"',
    ),
    "rank": Kind(
        "the input has more axes",
        'is an axis taken for another, or left out of a sum? If the rank is fixed, skip "rank"',
    ),
    "ignored": Kind(
        "labels are ignored", "does the mean count them, or do they still get a gradient?"
    ),
    "all-ignored": Kind("every label is ignored", "is the loss divided by 0?"),
    "dense": Kind("the target is dense", 'does it take only labels? Then skip "dense"'),
    "unnormalized": Kind(
        "a dense target does not sum to 1", "is the gradient p - t, and not p * sum(t) - t?"
    ),
    "zero-target": Kind("a masked logit has a zero target", "is 0 multiplied by -inf?"),
    "repeats": Kind(
        "an index is repeated", "does one gradient replace another, and not add to it?"
    ),
    "unequal": Kind(
        "queries, keys and values differ in size",
        'is one size used for another? If they must be equal, skip "unequal"',
    ),
    "seed": Kind("it is called again", "is the mask a function of the seed, and of nothing else?"),
}
