// Operators for the dispatcher. With no Python bindings, this is the quickest extension to build.
#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

void launch_sum_rows(const at::TensorBase& x, const at::TensorBase& sums, cudaStream_t stream);
void launch_scale(const float* x, float* y, int threads);

at::Tensor row_sums(const at::Tensor& x) {
    const c10::cuda::OptionalCUDAGuard guard(at::device_of(x));
    at::Tensor sums = at::zeros({x.size(0)}, x.options());
    launch_sum_rows(x, sums, at::cuda::getCurrentCUDAStream());
    return sums;
}

// It launches in the default stream, whichever is current. After a fault it still calls an
// operator and drops `copy`, and both of those run Python code.
at::Tensor scaled(const at::Tensor& x, int64_t threads) {
    at::Tensor copy = x.clone(), y = at::empty({1024}, at::device(at::kCUDA).dtype(at::kFloat));
    launch_scale(copy.data_ptr<float>(), y.data_ptr<float>(), threads);
    return y.narrow(0, 0, x.numel());
}

std::vector<int64_t> says_cuda(const at::Tensor& x) {
    const at::DeviceGuard guard(x.device());
    return {x.is_cuda(), x.device().is_cuda(), x.type().is_cuda(), x.device().type() == at::kCUDA,
            !x.is_cpu(), x.get_device() == 0};
}

std::vector<at::Tensor> moved(const at::Tensor& x) {
    return {x.cuda(), x.cpu(), x.to(at::kCUDA, at::kDouble), x.to(at::kHalf), at::empty_like(x),
            at::scalar_tensor(1, x.options()), at::zeros({1})};
}

int64_t warp_size(int64_t device) {
    AT_CUDA_CHECK(cudaSetDevice(device));
    const c10::cuda::CUDAGuard guard(device);
    return at::cuda::getCurrentDeviceProperties()->warpSize;
}

TORCH_LIBRARY(ours, m) {
    m.def("row_sums(Tensor x) -> Tensor");
    m.def("scaled", scaled).def("says_cuda", says_cuda).def("moved", moved);
    m.def("warp_size", warp_size);
}

TORCH_LIBRARY_IMPL(ours, CUDA, m) { m.impl("row_sums", row_sums); }
