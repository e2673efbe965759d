"""From a kernel in Numba, Triton or CUDA C++ to PTX, with no GPU.

numba/             Numba's kernels
triton/            Triton's kernels
cuda_cpp/          CUDA C++, which numba/ uses too, for the files that a kernel links
architectures.py   the kinds of GPU that kernels can be compiled for
assembler_log.py   what a kernel needs of one, as the assembler reports it
availability.py    which compiler this process has, and importing Numba safely
disk_cache.py      compiled code that is kept from one run to the next
patching.py        replacing a library's functions, from the table in its folder's patches.py
notices.py         the line that tells a user of a slow compilation

This package never imports the emulator, which hands it the functions that launch a kernel.
"""
