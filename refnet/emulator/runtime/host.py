"""What native code asks of Python in the middle of a launch."""

import ctypes
import re
from collections.abc import Generator, Hashable
from typing import Any

from refnet._util.instrumentation import findings_so_far
from refnet.emulator.errors import KernelError
from refnet.emulator.machine.faults import Kind
from refnet.emulator.machine.state import Access, Block, Fault, Request, Step, Warp
from refnet.emulator.native.types import WARP
from refnet.emulator.ptx.program import Program
from refnet.emulator.runtime.messages import Messages
from refnet.emulator.runtime.supervision import supervisor
from refnet.emulator.runtime.system_calls import Caller, CallError, make_call
from refnet.emulator.tools.counters import Counters
from refnet.emulator.tools.findings import report

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int32)


class Host:
    def __init__(
        self,
        launch: Any,
        name: str,
        program: Program,
        messages: Messages,
        counters: Counters | None,
    ) -> None:
        self._launch, self._name, self._program = launch, name, program
        self._messages, self._memory, self._counters = messages, messages.memory, counters
        self._error: BaseException | None = None
        self._charged = 0
        self._share_windows()

    def run(self, function: Any) -> None:
        """Call a native function with the launch, and raise whatever stopped it."""
        server = self._serve()
        next(server)
        callback = _Callback(server.send)
        self._launch.host = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            function(ctypes.byref(self._launch))
            if self._error:
                raise self._error
            self._charge()
        finally:
            self._error = None  # Its traceback refers to this object, and so to the arrays.
            server.close()

    def _serve(self) -> Generator[None, int, None]:
        """An exception cannot pass through native code, so it is kept until that has returned.

        Python raises KeyboardInterrupt as soon as it runs again. In a function that would be before
        its `try`, but a generator is inside that already.
        """
        try:
            request = yield
            while True:
                self._answer(request)
                request = yield
        except GeneratorExit:
            return
        except BaseException as error:
            self._error, self._launch.is_stopped = error, True
        while True:
            yield

    def _answer(self, request: int) -> None:
        if request == Request.FAULT:
            fault = Fault.at(self._launch.fault)
            if fault.kind == Kind.OUT_OF_MEMORY:
                raise MemoryError(f"kernel {self._name}: the emulator has run out of memory")
            self._report(self._messages.of(fault), self._messages.identity(fault))
        elif request == Request.SYSTEM_CALL:
            self._make_calls()
            self._share_windows()
        elif request == Request.DEVICE_ARRAYS:
            self._memory.add_other_arrays()
            self._share_windows()
        elif request == Request.SIGNALS:
            self._charge()
        elif request == Request.TRACE and self._counters:
            self._counters.add_to_trace([region.name for region in self._memory.regions])

    def _charge(self) -> None:
        earlier, self._charged = self._charged, self._launch.work
        supervisor.get().charge(self._charged - earlier)

    def _make_calls(self) -> None:
        access = Access.at(self._launch.access)
        warp, step = Warp.at(access.warp), Step.at(access.step).number
        instruction = self._messages.plans[step].instruction
        for lane in range(WARP):
            if access.lanes >> lane & 1 and not self._launch.is_stopped:
                caller = Caller(self._memory, Block.at(warp.block), WARP * warp.number + lane)
                try:
                    make_call(instruction, self._program, caller)
                except CallError as problem:
                    error = self._messages.error(step, warp.first_thread + lane, str(problem))
                    without_numbers = re.sub(r"-?\b\d\w*", "", str(problem))
                    self._report(error, (instruction.origin, without_numbers))
                    self._launch.is_stopped |= problem.is_fatal

    def _report(self, error: KernelError, identity: Hashable) -> None:
        if self._counters and self._counters.may_read_garbage(self._memory.regions):
            return self._counters.pass_over(error._with_prefix(f"kernel {self._name}"))
        if not findings_so_far.get():
            raise error from None  # The launch's caller puts the kernel's name in front.
        report(error._with_prefix(f"kernel {self._name}"), (self._name, identity))

    def _share_windows(self) -> None:
        windows = self._memory.windows
        self._launch.windows, self._launch.window_count = windows.ctypes.data, len(windows)
