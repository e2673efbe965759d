"""From each instruction to a function on NumPy arrays, with a file for each family.

instructions.py        which of the files below translates each opcode
arithmetic/            instructions that compute registers from registers
accesses.py            loads and stores
atomics.py             atomic updates and fences
async_copies.py        cp.async
collectives.py         shuffles, votes, reductions and barriers
calls.py               printf, assert, malloc and the other system calls
libdevice.py           exp, log and the like, for kernels that LLVM has compiled

They fetch their operands with operands.py, addressing.py and special_registers.py.
"""
