"""From CUDA C++ to PTX, with no GPU.

nvrtc.py      calling NVIDIA's run-time compiler
nvcc.py       calling nvcc and the host's compiler, for files that have host code too
mangling.py   the names in a source, from their symbols in the PTX
include/      the header that `load_cuda` puts before every source, and those for nvcc
"""
