"""The arguments of a Triton launch: checking them, and matching them to the PTX's parameters."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction, TensorWrapper, mangle_type

LAUNCH_OPTIONS = {field.name for field in dataclasses.fields(CUDAOptions)}  # such as num_warps


def bind(kernel: JITFunction, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Every parameter's value, in order. Triton's own errors would not name the kernel."""
    options = LAUNCH_OPTIONS.difference(kernel.arg_names)
    given = {name: value for name, value in keywords.items() if name not in options}
    try:
        kernel.signature.bind_partial(*args, **given)  # Report a misspelt name first.
        bound = kernel.signature.bind(*args, **given)
    except TypeError as error:
        raise TypeError(f"{kernel.__name__}({', '.join(kernel.arg_names)}): {error}") from None
    bound.apply_defaults()
    return bound.arguments


def for_compiler(
    kernel: JITFunction,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    pointer: Callable[[str, Any], Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments, with each array replaced by a pointer and NumPy's numbers by Python's."""
    constexprs = {parameter.name for parameter in kernel.params if parameter.is_constexpr}

    def convert(name: str, value: Any, is_constexpr: bool) -> Any:
        if isinstance(value, tuple):
            items = [convert(f"{name}[{i}]", item, is_constexpr) for i, item in enumerate(value)]
            return getattr(type(value), "_make", tuple)(items)  # a named tuple keeps its type
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, TensorWrapper):  # from triton.reinterpret
            return dataclasses.replace(pointer(name, value.base), dtype=value.dtype)
        if found := pointer(name, value):
            if is_constexpr:
                raise TypeError(f"argument {name!r} is an array, but is declared tl.constexpr")
            value = found
        if not is_constexpr:
            _check_type(name, value)
        return value

    def named(name: str, value: Any) -> Any:
        return convert(name, value, name in constexprs)

    names = [*kernel.arg_names, *kernel.arg_names[-1:] * len(args)]  # the last may be *rest
    return tuple(map(named, names, args)), {
        name: named(name, value) if name in kernel.arg_names else value
        for name, value in keywords.items()
    }


def _check_type(name: str, value: Any) -> None:
    try:
        mangle_type(value)
    except OverflowError:
        raise OverflowError(f"argument {name!r} is {value}, which 64 bits cannot hold") from None
    except KeyError:
        raise TypeError(f"argument {name!r} holds {value.dtype}, which Triton lacks") from None
    except TypeError:
        raise TypeError(
            f"argument {name!r} is a {type(value).__name__}; "
            "expected an array, a number, None, or a tuple of those"
        ) from None


def grid_sizes(grid: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    sizes = grid(arguments) if callable(grid) else grid
    if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= 3:
        raise TypeError(f"the grid is {sizes!r}; expected a tuple of one to three sizes")
    if not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"the grid is {sizes!r}; expected integers")
    return (*map(int, sizes), 1, 1)[:3]


def parameters(compiled: CompiledKernel, args: tuple[Any, ...]) -> Iterator[tuple[str, str, Any]]:
    """The name, Triton's type and the value of each parameter that the PTX has."""
    signature = compiled.src.signature
    if len(args) != len(signature):
        raise TypeError(f"{compiled.name} takes {len(signature)} arguments, not {len(args)}")
    for (name, type_), value in zip(signature.items(), args, strict=True):
        yield from _flatten(name, type_, value)
    # Scratch memory, for the tensor maps of sm_90 and for Triton's profiler. We run neither.
    yield from (("global scratch", "u64", 0), ("profile scratch", "u64", 0))


def _flatten(name: str, type_: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(type_, tuple):
        for i, item in enumerate(zip(type_, value, strict=True)):
            yield from _flatten(f"{name}[{i}]", *item)
    elif type_.startswith("tensordesc"):  # Without sm_90's tensor maps, its fields are passed.
        shape, strides = list(value.shape), list(value.strides)
        for part_type, parts in (
            ("*", [value.base]),
            ("i64", shape + strides),
            ("u1", [value.padding == "nan", value.round_f32_to_tf32]),
            ("i32", shape),
            ("i64", strides),
        ):
            yield from ((name, part_type, part) for part in parts)
    elif type_ != "constexpr":  # Triton also makes a constexpr of None, and of the integer 1.
        yield name, type_, value.base if isinstance(value, TensorWrapper) else value
