"""Data races and uses of undefined values, like compute-sanitizer's racecheck and initcheck.

Such a fault may leave the results right on the emulator, and spoil them on a GPU only now and then.
So comparing results does not find it.

setup.py          attaching the sanitizer to a launch
roles.py          what each step of a kernel means to it
state.py          its structs

These are native code:

observer.py       the one function that the emulator calls
races.py          whether an access races with an earlier one
shadow.py         the earlier accesses to each word
shared_reads.py   the reads of shared memory that need not be recorded there
ordering.py       which accesses barriers put in order
handoffs.py       which accesses fences and atomics put in order, with clocks.py
locks.py          the fence that a lock's first holder needs
copies.py         asynchronous copies that have not been waited for
touched.py        which bytes a launch uses, for the stand-in device's check of streams
undefined.py      where undefined values go, until one is used
"""
