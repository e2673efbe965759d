// In place of PyTorch's header of this name. The emulator keeps no freed memory for later use.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>

namespace c10::cuda::CUDACachingAllocator {

inline void recordStream(const DataPtr&, CUDAStream) {}
inline void emptyCache() {}

}  // namespace c10::cuda::CUDACachingAllocator
