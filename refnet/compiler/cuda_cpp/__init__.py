"""From CUDA C++ to PTX, with no GPU."""
