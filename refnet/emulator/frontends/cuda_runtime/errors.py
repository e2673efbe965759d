"""The ways in which a call of the runtime can fail."""

from typing import Any


class Refusal(Exception):
    """The call returns an error, as on a GPU. A correct program may try it, and look at that."""

    def __init__(self, status: str, message: str = "") -> None:
        super().__init__(message)
        self.status = status  # such as "InvalidValue", for cudaErrorInvalidValue


class Mistake(Refusal):
    """No correct program makes this call, so it is a finding."""

    def __init__(self, message: str, status: str = "InvalidValue") -> None:
        super().__init__(status, message)


class Unsupported(NotImplementedError):
    """The program needs something that the stand-in lacks."""


def bindings() -> Any:
    """NVIDIA's own Python bindings, for CUDA's constants and the texts of its errors."""
    from cuda.bindings import runtime

    return runtime


def code_of(status: str) -> int:
    return int(getattr(bindings().cudaError_t, f"cudaError{status}"))
