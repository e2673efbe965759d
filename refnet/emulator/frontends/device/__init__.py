"""The one stand-in device that Numba, Triton, CUDA C++ and PyTorch see in an unchanged program.

It does each piece of work at once. A card would only queue it, so the device also keeps track of
what the program has waited for, and reports what would go wrong if the work ran late.

operations.py      launches, copies and waiting, which is all that the four front ends ask for
properties.py      the device's name and attributes
memory.py          its allocations, which are in the host's memory
streams.py         streams and events, and the order that they give to work
races.py           two streams that use the same bytes with nothing to order them
host_accesses.py   the host using bytes that a stream may still be using
ranges.py          sets of bytes
pages.py           the operating system's calls that map and protect memory
places.py          the line of the program that made a call
faults.py          raising an error from a function that C has called
"""
