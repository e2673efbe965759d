"""From the LLVM IR of a Numba kernel to PTX with nothing of NVIDIA's, by LLVM's NVPTX back end.

That back end is part of llvmlite, which comes with Numba. Its PTX is for the emulator alone.

backend.py      linking, optimising and generating code
accesses.py     keeping each load and store where the source has it
libdevice.py    the mathematical functions, which NVIDIA's compiler would supply
intrinsics.py   shuffles and votes, which it spells in a way of its own
lines.py        the line of each instruction, and the lines of the calls that led to it
layout.py       an order of the basic blocks in which threads reconverge on the emulator
"""
