"""The kinds of case. Each is aimed at a fault that people have really made."""

# Each description completes "It fails only when ...".
KINDS = {
    "random": "the input is ordinary",
    "sizes": "the input is ordinary",
    "one-hot": "one element is far the largest",
    "spike": "one element, in any column, is far the largest",
    "integers": "small integers are summed",
    "constant": "a row is constant",
    "padding": "a row lies away from 0",
    "large-mean": "the mean is large",
    "tiny": "the values are tiny",
    "overflow": "the values are large",
    "negative": "a row is far below 0",
    "positive": "a row is far above 0",
    "offset": "all of a row is huge",
    "wide-range": "a row spans a wide range",
    "rising": "the maximum rises along a row",
    "masked": "a stretch of a row is -inf",
    "masked-row": "a whole row is -inf",
    "nan": "the input holds NaN",
    "ties": "extremes are tied",
    "kink": "an input is exactly at a kink",
    "tails": "the output flattens out",
    "growing": "the state grows from step to step",
    "gates": "values stay near 0, near 1 or far from 0 along a whole axis",
    "mixed-scales": "one input is large and another is tiny",
    "skewed": "a mask or the indices are very uneven",
    "large-sum": "a sum is large",
    "long-sum": "a sum is long",
    "many-rows": "there are over 65,535 rows",
    "huge": "there are over 2³¹ elements",
    "strided": "the input is not contiguous",
    "second-call": "it has been called before with the same buffers",
    "rank": "the input has more axes",
    "ignored": "labels are ignored",
    "all-ignored": "every label is ignored",
    "dense": "the target is dense",
    "unnormalized": "a dense target does not sum to 1",
    "zero-target": "a masked logit has a zero target",
    "repeats": "an index is repeated",
    "unequal": "queries, keys and values differ in size",
    "grouped": "several heads share their keys and values",
    "boolean-mask": "there is a mask of booleans",
    "float-mask": "there is a mask of floats",
    "positions": "the positions do not count up from 0",
    "late": "the positions are large",
    "own-positions": "each sequence has positions of its own",
    "first-step": "it is the first step",
    "late-step": "many steps have been taken",
    "zero-gradient": "the gradient is 0",
    "cancelling": "the step nearly cancels the weight",
    "small-norm": "the norm is below max_norm",
    "seed": "it is called again",
}

# These need more of an implementation than the others do, so they are run only if they are named.
ON_REQUEST = ("grouped", "boolean-mask", "float-mask", "own-positions")

# The values in these kinds are random, so the rounding errors of their elements are independent.
ORDINARY = ("random", "sizes")

# A correct implementation may not take these at all. Each completes "If it takes only ...".
OPTIONAL = {
    "strided": "contiguous arrays",
    "rank": "one number of axes",
    "dense": "labels",
    "positions": "the positions 0, 1, 2 and so on",
    "unequal": "as many queries as keys, and as many features as values",
}
