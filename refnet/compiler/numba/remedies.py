"""What to do about the commonest mistakes that keep a kernel from compiling.

A wrong remedy is worse than none. So each is tied to Numba's own account of the failure, and
where that fits several mistakes, to the line's code as well.
"""

import difflib
import re
import sys
from typing import NamedTuple

from refnet.compiler.patching import Function


class Mistake(NamedTuple):
    cause: str  # a pattern for Numba's words, whose named groups the remedy may quote
    remedy: str
    code: str = ""  # a pattern for the line


# Numba gives a call that it cannot compile as " >>> name(types of the arguments)".
_NUMBER = r"(?:u?int\d+|float\d+|Literal\[int\]\(-?\d+\))"
_ARRAY = r"(?:readonly )?array\([^()]*\)"
_TUPLE = r"(?:Uni)?Tuple\((?:[^()]|\(-?\d+\))*\)"
_MATH = r"(?P<name>exp|expm1|log|log1p|log2|sqrt|tanh|erf|floor|ceil)"
_UNSUPPORTED = r"(?:NumPy function 'numpy\.|<ufunc ')"  # the built-in target's, and numba-cuda's
_ARITHMETIC = r"(?:i?(?:add|sub|mul|truediv|floordiv|mod|pow)|neg|lt|le|gt|ge|eq|ne)"
_NEW_ARRAY = r"function (?:shared|local)\.array>.*\n \n >>> array\("
_NUMPY = rf"(?:{_UNSUPPORTED}|>>> )"

_PRINT = 'A kernel cannot build strings. Give print the pieces: print("i is", i).'
_LOOP = (
    "A thread computes with one number at a time. Index down to an element, as in x[i, j], and "
    "use a loop or more threads for the rest."
)
_ALLOCATE = (
    "A kernel cannot allocate arrays. Pass one in as an argument, or declare one of constant size "
    "with cuda.local.array(8, numba.float32) or cuda.shared.array."
)
_NO_LISTS = (
    "A kernel has no lists, dicts or generators. Accumulate in a for loop, or keep the values in a "
    "tuple or in cuda.local.array(8, numba.float32)."
)

# The first that fits is taken.
MISTAKES = (
    # Printing
    Mistake(r">>> str\(|format spec in f-strings", _PRINT),
    Mistake(r">>> (mod|add)\(Literal\[str\]|'format' of type Literal\[str", _PRINT, r"\bprint\("),
    Mistake(
        r"printing unimplemented for values of type (readonly )?array",
        "print takes numbers and fixed strings. Print one element at a time: print(x[i]).",
    ),
    Mistake(r"print\(\) function .* keyword arguments", "Leave out end=, sep= and the like."),
    # A thread's index
    Mistake(
        r">>> .*\bDim3\b|index type Dim3|of type Dim3",
        "threadIdx, blockIdx, blockDim and gridDim each have three parts. Choose one with .x, .y "
        "or .z, as in cuda.threadIdx.x.",
    ),
    Mistake(
        r"name '(?P<name>threadIdx|blockIdx|blockDim|gridDim|syncthreads)' is not defined",
        "Write cuda.{name}.",
    ),
    Mistake(
        r"(name|attribute) '(_+syncthreads|synchronize|sync_threads|sync|barrier)'",
        "The barrier for a block's threads is cuda.syncthreads().",
        r"cuda\.|__syncthreads",
    ),
    Mistake(
        r"failed to unpack int|wrong tuple length|'ndim'",
        "cuda.grid(n) gives n indices: i = cuda.grid(1), or i, j = cuda.grid(2).",
        r"cuda\.grid\(",
    ),
    # Shared and local arrays
    Mistake(
        _NEW_ARRAY + r"(.*shape=)?((Uni)?Tuple\((Literal\[int\]\(\d+\), )*)?(u?int|float)\d+",
        "The shape must be a constant int, or a tuple of them. It cannot come from an argument, "
        "and Numba does not work out even TILE + 1. Set PADDED = TILE + 1 above the kernel, and "
        "use that name.",
    ),
    Mistake(
        _NEW_ARRAY + r".*(\n.*argument: 'dtype'|Function\(<class ')",
        "Give the type of the elements, with its width: (shape, numba.float32), or numba.int32.",
    ),
    Mistake(
        r"stubs\.(?P<space>shared|local)'>\) with parameters",
        "Write cuda.{space}.array(shape, dtype).",
    ),
    # Returning
    Mistake(
        r"No conversion from .* to none",
        "A kernel cannot return a value. Store the result in an array that is one of its "
        "arguments: out[i] = value.",
        r"\breturn\b",
    ),
    Mistake(
        rf">>> (setitem|{_ARITHMETIC})\((.*, )?none[,)]",
        "A value here is None. If it comes from a device function, give that function a return.",
    ),
    # Indexing
    Mistake(
        r"Unsupported array index type float",
        "An index must be an integer. Divide with //, since / gives a float, or use int().",
    ),
    Mistake(
        r"cannot index .*array\(\w+, (?P<axes>\d+)d, \w\) with (?P<given>\d+) indices",
        "This array is {axes}-D, and it is given {given} indices. Use fewer, or pass an array of "
        "the shape that the kernel expects.",
    ),
    Mistake(
        rf">>> [gs]etitem\({_NUMBER},",
        "This indexes a single number. Remove an index, or pass an array where the kernel "
        "expects one.",
    ),
    Mistake(
        r"tuple index out of range",
        "The array has fewer axes than this expects. They are counted from 0, so a 1-D array has "
        "only shape[0].",
        r"\.shape\[",
    ),
    Mistake(
        r"Cannot modify readonly array",
        "This array is read-only, as any global array is in a kernel. Pass a writable one as an "
        "argument.",
    ),
    Mistake(
        rf">>> {_ARITHMETIC}\(({_TUPLE}, {_NUMBER}|{_NUMBER}, {_TUPLE})\)",
        "One side is a tuple, such as x.shape or cuda.grid(2). Take one number from it, as in "
        "x.shape[0] or i, j = cuda.grid(2).",
    ),
    Mistake(
        rf"not enough values to unpack|object has no attribute 'dtype'|>>> \w+\({_NUMBER}, ",
        "An atomic takes the array and the index separately: cuda.atomic.add(array, index, value).",
        r"cuda\.atomic\.(add|sub|max|min)\(\w+(\[[^][]*\] *,|, *[^,]*$)",
    ),
    Mistake(r"(name|attribute) 'atomicAdd'", "Write cuda.atomic.add(array, index, value)."),
    Mistake(
        r"indexing (?P<axes>\d+)-D array with \d+-D index",
        "The array is {axes}-D, so an atomic needs an index for each axis, as in (i, j) for two.",
        r"cuda\.atomic\.",
    ),
    Mistake(
        rf">>> range\((.*, )?({_ARRAY}|{_TUPLE})",
        "range takes integers. The length of an array's first axis is x.shape[0].",
    ),
    # NumPy, and arithmetic on whole arrays
    Mistake(
        _NUMPY + r"where\b",
        "np.where makes an array, which a kernel cannot. For one element, write a if condition "
        "else b.",
    ),
    Mistake(
        _NUMPY + r"(zeros|ones|empty|full|arange|array)(_like)?\b", _ALLOCATE, r"\b(np|numpy)\."
    ),
    Mistake(r"attribute '(device_array|to_device)(_like)?' of type Module", _ALLOCATE),
    Mistake(rf"{_UNSUPPORTED}{_MATH}'", "Use math.{name}, on one element at a time."),
    Mistake(rf"{_UNSUPPORTED}abs(olute)?'", "Use Python's own abs, on one element at a time."),
    Mistake(_NUMPY + r"clip\b", "For one element, write min(max(value, low), high)."),
    Mistake(
        _NUMPY + r"(npy_|array_)?(a?max|a?min|arg(max|min)|mean|var|std|dot|matmul)\(.*array\(",
        _LOOP,
    ),
    Mistake(r"arg mismatch: i8\*", _LOOP, r"\w.*@|\bdot\("),
    Mistake(r"<ufunc '(add|subtract|multiply|divide|power|negative)'>|_ol_array_allocate", _LOOP),
    Mistake(r"NRT required but not enabled", _NO_LISTS, r"(=|\bin) *\["),
    Mistake(r"NRT required but not enabled|Unknown attribute '_allocate'", _LOOP),
    Mistake(rf">>> {_ARITHMETIC}\((.*, )?{_ARRAY}", _LOOP),
    Mistake(rf">>> \w+\((.*, )?{_ARRAY}", _LOOP, r"^[^(]*\bmath\.\w+\([^()]*\)[^(]*$"),
    Mistake(
        rf">>> setitem\({_ARRAY}, ({_NUMBER}|{_TUPLE}), {_ARRAY}\)",
        "The right side is an array, and the left has no room for it. Index both down to an "
        "element, as in y[i] = x[i, j].",
    ),
    Mistake(
        rf"Cannot unify ({_NUMBER} and {_ARRAY}|{_ARRAY} and {_NUMBER}) for '(?P<name>\w+)",
        "{name} is a number in one place and an array in another, and it must keep one type. "
        "Look for a missing index, or use two names.",
    ),
    Mistake(
        rf"Unknown attribute '(astype|to)' of type {_NUMBER}",
        "Convert a number by calling its new type: numba.float32(value), or int(value).",
    ),
    # Calls
    Mistake(
        r"Untyped global name '(?P<name>\w+)'.* <class 'function'>",
        "{name} is an ordinary Python function. Put @cuda.jit(device=True) above its def.",
    ),
    Mistake(
        r">>> getitem\(type\(CUDADispatcher",
        "A kernel cannot launch another. Launch both from Python, or call a device function, "
        "which takes no square brackets.",
    ),
    Mistake(
        rf"Invalid use of ({_NUMBER}|{_TUPLE}|{_ARRAY}|Dim3) with parameters",
        "This calls something that is not a function. x.size and cuda.threadIdx.x take no "
        "parentheses, an index takes square brackets, and a variable named max hides max().",
    ),
    Mistake(
        r"missing .*required .*argument",
        "A shuffle's first argument is the mask of the lanes that take part, which is 0xFFFFFFFF "
        "for a whole warp.",
        r"cuda\.shfl_(\w+_)?sync\((?!0x|-1|\w*(mask|MASK|FULL))",
    ),
    Mistake(
        r"module 'math' has no attribute '(?P<name>max|min|abs|round)'", "Use Python's own {name}."
    ),
    Mistake(r"module 'math' has no attribute 'rsqrt'", "Write 1 / math.sqrt(value)."),
    Mistake(rf"name '{_MATH}' is not defined", "Import math, and write math.{name}."),
    Mistake(
        r"Module\(<module '(numpy\.)?random'",
        "Make the random numbers on the host and pass them in, or use numba.cuda.random.",
    ),
    # The rest of Python
    Mistake(r">>> i?xor\((.*, )?float", "^ is the exclusive or of integers. A power is **."),
    Mistake(
        r"failed to analyze the bytecode. Variable '(?P<name>\w+)' is not defined",
        "Give {name} a value in this function before this line. A kernel cannot change a global.",
    ),
    Mistake(
        r"of type list\(|>>> \w+\((list\(|DictType)|yield in a closure|'build_(list|map|set)'",
        _NO_LISTS,
    ),
    Mistake(r"opcode \(STORE_GLOBAL\)", "A kernel cannot change a global. Write to an array."),
    Mistake(
        r"OverloadSelector.*\(List\(|Untyped global name .*(class '(dict|list)'|reflected list)",
        "A kernel cannot use a global list or dict. Make it a tuple or a NumPy array, or pass "
        "its values as arguments.",
    ),
    Mistake(
        r"Untyped global name '(?P<name>\w+)'.* <class '\w+\.",
        "A kernel cannot use a Python object such as {name}. Pass it numbers and arrays.",
    ),
    Mistake(
        r"Untyped global name 'breakpoint'",
        "A debugger needs the simulator. Run NUMBA_ENABLE_CUDASIM=1 python script.py, or remove "
        "this line.",
    ),
    Mistake(r"opcode \(IMPORT_NAME\)", "Move the import above the kernel."),
)


def remedy_for(cause: str, code: str, function: Function) -> str | None:
    """`cause` is in Numba's words, and `code` is the line of `function` that it failed on."""
    for mistake in MISTAKES:
        if (found := re.search(mistake.cause, cause)) and re.search(mistake.code, code):
            return mistake.remedy.format_map(found.groupdict())
    return _spelling(cause, function)


def _spelling(cause: str, function: Function) -> str | None:
    if found := re.search(r"name '(?P<name>\w+)' is not defined", cause):
        known = [*function.__code__.co_varnames, *function.__globals__]
        advice = f"Define or import {found['name']} first."
    elif found := re.search(r"module '(?P<module>[\w.]+)' has no attribute '(?P<name>\w+)'", cause):
        known, advice = dir(sys.modules.get(found["module"])), ""
    else:
        return None
    guesses = difflib.get_close_matches(found["name"], known, n=1, cutoff=0.8)
    return f"{advice} Did you mean {guesses[0]}?".strip() if guesses else advice or None
