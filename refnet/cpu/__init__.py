"""The maths in pure NumPy: the same files and functions as `refnet.cuda`.

The functions take arrays that a layer has validated and folded, in float32 or float64. They are
there to be read, and their signatures may change.
"""
