"""Carrying the Python names of shared arrays through to the PTX, for messages and profiles.

Numba only numbers shared arrays. For `tile = cuda.shared.array(...)` the name travels like this:

    in Numba's LLVM IR   a comment,  ; _cudapy_smem_1 is tile
    in what NVVM gets    the symbol  _cudapy_smem_1_74696c65, with the name in hexadecimal
"""

import inspect
import re

from refnet.compiler.patching import Function


def note_the_name(original: Function, prefix: str) -> str:
    """Numba is making a symbol. The statement that it is compiling is further up the call stack."""
    symbol, frame = original(prefix), inspect.currentframe()
    while frame and not hasattr(frame.f_locals.get("inst"), "target"):
        frame = frame.f_back
    if frame and (variable := frame.f_locals["inst"].target.unversioned_name).isidentifier():
        frame.f_locals["self"].builder.comment(f"{symbol} is {variable}")
    return symbol


def with_array_names(module: str) -> str:
    """LLVM IR in which the symbols of shared arrays end in their names."""
    for symbol, variable in re.findall(r"; (_cudapy_smem_\d+) is (\w+)", module):
        module = module.replace(f'"{symbol}"', f'"{symbol}_{variable.encode().hex()}"')
    return module


def variable_of(symbol: str) -> str:
    """The Python name of a shared array, from its symbol in the PTX; "" if that does not say."""
    named = re.fullmatch(r"_cudapy_smem_\d+_([0-9a-f]*)", symbol)
    return bytes.fromhex(named[1]).decode() if named else ""
