"""Algebra on a thread's whole fragment of a row. `layout.py` explains the terms.

With these a kernel needs one call for each step of its formula, and no loop over the elements.
Each function writes to its first argument, since a kernel cannot allocate a result.
"""

from refnet.cuda.language import Real, Registers, device_function


@device_function
def fill(a: Registers, value: Real) -> None:
    """a[:] = value"""
    for k in range(len(a)):
        a[k] = value


@device_function
def add_to(a: Registers, b: Registers) -> None:
    """a += b"""
    for k in range(len(a)):
        a[k] += b[k]


@device_function
def add_product(a: Registers, b: Registers, c: Registers) -> None:
    """a += b * c"""
    for k in range(len(a)):
        a[k] += b[k] * c[k]


@device_function
def multiply(result: Registers, a: Registers, b: Registers) -> None:
    """result = a * b"""
    for k in range(len(a)):
        result[k] = a[k] * b[k]
