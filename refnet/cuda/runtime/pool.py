"""Reusing device memory, since allocating it is slow and freeing it waits for the whole GPU.

All kernels run in order on one stream. So a buffer can be lent again as soon as Python is done with
it, even while a kernel that uses it is still in the queue.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

MAX_IDLE_BYTES = 2**32


class _Loan:
    pass


class Pool:
    def __init__(self, allocate: Callable[[int, np.dtype], Any]) -> None:
        self._allocate = allocate
        self._idle: dict[tuple[int, np.dtype], list[Any]] = {}
        self._idle_bytes = 0
        # A loan may end in any thread at any moment, so its end only appends here.
        self._returned: deque[Any] = deque()
        self._lock = threading.Lock()

    def lend(self, size: int, dtype: np.dtype) -> tuple[Any, object]:
        """A buffer, and its loan. When the loan is dropped, the buffer comes back."""
        with self._lock:
            while self._returned:
                buffer = self._returned.popleft()
                self._idle.setdefault((buffer.size, buffer.dtype), []).append(buffer)
                self._idle_bytes += buffer.nbytes
            if idle := self._idle.get((size, dtype)):
                buffer = idle.pop()
                self._idle_bytes -= buffer.nbytes
            else:
                if self._idle_bytes > MAX_IDLE_BYTES:  # the sizes in use have changed
                    self._idle, self._idle_bytes = {}, 0
                buffer = self._allocate(size, dtype)
        loan = _Loan()
        weakref.finalize(loan, self._returned.append, buffer)
        return buffer, loan
