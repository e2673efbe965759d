// nvcc reads this file three times, so it includes as little of PyTorch as it can.
#include <ATen/Dispatch.h>
#include <ATen/core/TensorBase.h>
#include <c10/cuda/CUDAException.h>

#include <ATen/cuda/Atomic.cuh>

#include "factor.h"

template <typename T>
__global__ void sum_rows(at::PackedTensorAccessor32<T, 2> x, T* sums) {
    gpuAtomicAdd(&sums[blockIdx.x], x[blockIdx.x][threadIdx.x]);
}

__global__ void scale(const float* x, float* y) {
    y[threadIdx.x] = FACTOR * x[threadIdx.x] + OFFSET;
}

void launch_sum_rows(const at::TensorBase& x, const at::TensorBase& sums, cudaStream_t stream) {
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "sum_rows", [&] {
        sum_rows<scalar_t><<<x.size(0), x.size(1), 0, stream>>>(x.packed_accessor32<scalar_t, 2>(),
                                                                sums.data_ptr<scalar_t>());
    });
    C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void launch_scale(const float* x, float* y, int threads) {
    scale<<<1, threads>>>(x, y);
}
