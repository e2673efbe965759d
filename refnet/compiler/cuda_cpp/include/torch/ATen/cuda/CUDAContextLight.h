// In place of PyTorch's header of this name, which needs those of cuBLAS and cuSPARSE.
#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <cuda_runtime_api.h>

namespace at::cuda {

inline bool is_available() { return true; }
inline int64_t getNumGPUs() { return 1; }

inline cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device) {
    static cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device < 0 ? 0 : device));
    return &properties;
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return getCurrentDeviceProperties()->warpSize; }

}  // namespace at::cuda
