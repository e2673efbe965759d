"""From CUDA C++ to PTX, with no GPU.

nvrtc.py      calling NVIDIA's run-time compiler
mangling.py   the names in a source, from their symbols in the PTX
include/      the header that `load_cuda` puts before every source
"""
