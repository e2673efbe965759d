// In place of PyTorch's header of this name, which needs those of cuBLAS and cuSPARSE.
#pragma once

#include <ATen/Context.h>
#include <c10/cuda/CUDAException.h>

#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)
