class KernelError(RuntimeError):
    """A kernel did something that is a fault on a GPU, or that the emulator cannot run."""


class Fault(Exception):
    """A fault in one lane. The machine adds where it happened, and raises a KernelError."""

    def __init__(self, message: str, lane: int) -> None:
        super().__init__(message)
        self.lane = lane
