"""From a Numba kernel to PTX, with no GPU.

cache.py          PTX kept on disk, under the key that cache_key.py makes
toolchain.py      compiling a kernel, and Numba's types for its arguments
linking.py        from LLVM IR and linked files to PTX, and the registers and stack that it needs
nvptx/            from LLVM IR to PTX where NVIDIA's compiler is not installed
built_in_additions.py   what numba-cuda's kernels can use, and the built-in target's could not
patches.py        the table of what refnet replaces in Numba to compile kernels
device_patches.py the table of what it replaces to put the emulator in a GPU's place
replacements.py   the functions that it puts there
checks.py         the variant of a kernel that checks its indices and its local arrays
array_names.py    the Python names of shared arrays
lock.py           one compilation at a time
bfloat16.py       converting to and from bfloat16 in a kernel
gpu.py            what a run on a GPU needs, and numba-cuda has no public call for
"""
