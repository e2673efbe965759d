"""A stand-in for CUDA's runtime library, against which C++ programs and extensions are linked.

nvcc turns `kernel<<<grid, block>>>(x)` into calls of that library, and puts each file's PTX into
its object file. Here every such call comes to the Python function of the same name.

program.py        running a whole program, for `refnet run program.cu`
library.py        linking objects with the stand-in, into a library that this process can load
structs.cpp       the few calls that take large structs, in terms of simpler ones
dispatch.py       from a call in C to its function, with arguments.py and errors.py
device_calls.py   the calls about the device and errors
memory_calls.py   those that allocate, copy and fill
stream_calls.py   those on streams and events
kernel_calls.py   those that register and launch kernels, with modules.py and reachable.py
state.py          what the runtime keeps for the process and for each thread
"""
