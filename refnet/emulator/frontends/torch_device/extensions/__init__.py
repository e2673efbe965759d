"""PyTorch's extensions in CUDA C++, built against the stand-in runtime.

loading.py     `load` and `load_inline`, from the point where PyTorch has written their sources
compiling.py   from a source and its flags to an object file
tensors.cpp    linked into each extension, so that a tensor on the card says so in C++ too
c10_cuda.cpp   linked in likewise: the streams and device guards that a CPU build of PyTorch lacks
calls.py       what those two files ask of Python
"""
