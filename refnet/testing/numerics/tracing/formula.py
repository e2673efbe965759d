"""Running a user's formula. Whatever goes wrong here is a user error, and never a verdict."""

import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import refnet.testing.numerics.tracing.primitives  # noqa: F401 (it fills the table of known functions)
from refnet.testing.numerics.precision import is_float
from refnet.testing.numerics.tracing.array import LostTrack, Traced
from refnet.testing.numerics.tracing.rebinding import is_the_users, rebound
from refnet.testing.numerics.tracing.trace import Trace
from refnet.testing.numerics.tracking.duck_array import DuckArray, UnknownFunction, plain


class Refused(TypeError):
    """The formula does something that no reference may, whatever the shapes of its arguments."""


class Formula(NamedTuple):
    role: str  # "reference" or "backward"
    function: Callable[..., Any]

    def on_arrays(self, arguments: Sequence[Any]) -> Any:
        """The result for copies of NumPy arrays: one array, or a tuple of them."""
        try:
            with np.errstate(all="ignore"):
                return self._checked(self.function(*_each(_copy, arguments)))
        except MemoryError:
            raise
        except (Refused, UnknownFunction) as error:
            raise TypeError(f"Op: the {self.role} is refused: {error}{_place(error)}") from error
        except Exception as error:
            raised = f"Op: the {self.role} raised {type(error).__name__}: {error}{_place(error)}"
            if _expects_tensors(self.function, error):
                raise TypeError(
                    f'{raised}. It got NumPy arrays. If it is in PyTorch, give framework="torch"'
                ) from error
            shapes = ", ".join(map(str, _each(np.shape, arguments)))
            raise ValueError(
                f"{raised}, for arguments of the shapes {shapes}. Is `shapes` right? If it takes "
                "only some sizes, say so, as in 2*half or with sizes="
            ) from error

    def _checked(self, y: Any) -> Any:
        if isinstance(y, tuple | list) and y:
            return tuple(part if part is None else self._one(part) for part in y)
        return self._one(y)

    def _one(self, y: Any) -> np.ndarray:
        array = np.asarray(y)
        is_real = array.dtype.kind == "f" or is_float(array)
        if not is_real and array.dtype.kind not in "biu":
            raise TypeError(f"it returned {type(y).__name__}, and not real numbers")
        return array.astype(np.float64) if is_real else array

    def traced(self, trace: Trace, arguments: Sequence[Any], expected: Any) -> Any:
        """The result for Traced arguments, which must match `expected`, from `on_arrays`."""
        try:
            with np.errstate(all="ignore"):
                y = rebound(self.function, trace)(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            cause = next((e for e in _chain(error) if isinstance(e, UnknownFunction)), error)
            raise UnknownFunction(_culprit(cause) + _place(cause)) from error
        y = tuple(y) if isinstance(expected, tuple) else y
        parts = zip(y, expected, strict=True) if isinstance(y, tuple) else [(y, expected)]
        if trace.tracker and not all(part is None or _agrees(part, value) for part, value in parts):
            raise UnknownFunction(
                f"the {self.role}, whose result changes when it is followed. It may write into a "
                "view of an array, where it should assign to the array itself, or draw random "
                "numbers"
            )
        return y


def _each(function: Callable[[Any], Any], arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(_each(function, x) if isinstance(x, tuple) else function(x) for x in arguments)


def _copy(x: Any) -> Any:
    return x if x is None else np.array(plain(x))


def _agrees(traced: Any, expected: np.ndarray) -> bool:
    value = np.asarray(plain(traced), np.float64)
    if value.shape != expected.shape:
        return False
    # The two differ in the order of their sums, and where the formula casts to a narrower type.
    numbers = traced.numbers if isinstance(traced, Traced) else None
    error = numbers.error if isinstance(numbers, DuckArray) and numbers.dtype != bool else 0
    with np.errstate(all="ignore"):
        size = np.abs(expected * 1.0).max(initial=0, where=np.isfinite(expected))
        return not np.any(np.abs(value - expected) > 1e-6 * size + 100 * error)


def _expects_tensors(function: Any, error: Exception) -> bool:
    """Whether the error comes from giving NumPy's arrays to code that was written for PyTorch."""
    torch = sys.modules.get("torch")
    if torch is None or getattr(function, "takes_arrays", False):
        return False
    if isinstance(error, AttributeError) and isinstance(error.obj, np.ndarray):
        return hasattr(torch.Tensor, error.name or "")
    frames = traceback.walk_tb(error.__traceback__)
    return (
        isinstance(function, torch.nn.Module)
        or any(frame.f_globals.get("__name__", "").startswith("torch.") for frame, _ in frames)
        # PyTorch's compiled functions leave no frame, and NumPy's methods know no `dim`.
        or (isinstance(error, TypeError) and bool(re.search("Tensor|'(keep)?dim'", str(error))))
    )


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__cause__ or error.__context__)]


def _place(error: BaseException) -> str:
    """The user's line at which it was raised."""
    frames = traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_the_users(frame.f_globals.get("__name__", ""))
    )
    if not frames:
        return ""
    line = f": {frames[-1].line}" if frames[-1].line else ""
    return f" (in {frames[-1].name}, line {frames[-1].lineno}{line})"


def _culprit(error: BaseException) -> str:
    if isinstance(error, UnknownFunction) and not isinstance(error, LostTrack):
        return error.name
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if not is_the_users(module) and not module.startswith("refnet."):
            public = ".".join(part for part in module.split(".") if not part.startswith("_"))
            return f"{public}.{frame.f_code.co_qualname}".removesuffix(".__call__")
    return error.name if isinstance(error, LostTrack) else f"a step that raises {error!r} for it"
