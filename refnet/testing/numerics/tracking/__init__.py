"""Running error analysis: the float64 reference, run on pairs of (value, error).

The error is how far rounding may have moved that element in a correct implementation of the stated
precision. It is large where digits cancel and small where they do not, so an element of 1e-30
beside one of 1 gets a tolerance of its own. No formula is written twice: `refnet.cpu` runs
unchanged on an array type that carries the pair. The method is in section 3.3 of Higham, Accuracy
and Stability of Numerical Algorithms.
"""
