"""From a Numba kernel to PTX, with no GPU.

All use of Numba's internals is here and in `refnet/emulator/frontends/numba_device`.

availability.py   whether this process can compile, and importing Numba safely
toolchain.py      compiling a kernel, and the registers and stack that it needs
patches.py        the changes to numba-cuda that are in place while refnet compiles
checks.py         the variant of a kernel that checks its indices and its local arrays
linking.py        from LLVM IR and linked files to PTX
driverless.py     compiling through Numba's own dispatcher, as a kernel with a signature does
cache.py          PTX kept on disk, under the key that cache_key.py makes
notices.py        the line that tells a user of a slow compilation
gpu.py            what a run on a GPU needs and numba-cuda has no public call for
triton_*.py       a driver for Triton, and all use of Triton's internals
"""
