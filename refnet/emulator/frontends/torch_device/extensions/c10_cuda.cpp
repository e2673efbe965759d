// A CPU build of PyTorch has the headers in c10/cuda, but not the library behind them. This is as
// much of that library as streams, device guards and the checking of errors need.
#define getDeviceGuardImpl getRegisteredGuardImpl  // so that it can be defined again below
#include <c10/core/impl/DeviceGuardImplInterface.h>
#undef getDeviceGuardImpl
namespace c10::impl {
const DeviceGuardImplInterface* getDeviceGuardImpl(DeviceType type);
}
#include <c10/cuda/impl/CUDAGuardImpl.h>

extern "C" cudaStream_t refnetCurrentStream();
extern "C" void refnetSetCurrentStream(cudaStream_t stream);

namespace c10::cuda {

void c10_cuda_check_implementation(int32_t code, const char* file, const char* function,
                                   uint32_t line, bool) {
    if (code == cudaSuccess) return;
    cudaGetLastError();
    throw Error({function, file, line}, str("CUDA error: ", cudaGetErrorString(cudaError_t(code))));
}

DeviceIndex device_count() noexcept { return 1; }
DeviceIndex current_device() { return 0; }
cudaError_t GetDevice(DeviceIndex* device) { return *device = 0, cudaSuccess; }
cudaError_t SetDevice(DeviceIndex device, bool) { return cudaSetDevice(device); }
cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
void set_device(DeviceIndex device, bool) { C10_CUDA_CHECK(cudaSetDevice(device)); }
DeviceIndex ExchangeDevice(DeviceIndex device) { return set_device(device), 0; }
void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }

// A stream's id is its handle.

CUDAStream getStreamFromExternal(cudaStream_t handle, DeviceIndex) {
    return CUDAStream(Stream(Stream::UNSAFE, Device(kCUDA, 0), reinterpret_cast<StreamId>(handle)));
}

CUDAStream getStreamFromPool(int priority, DeviceIndex) {
    cudaStream_t handle;
    C10_CUDA_CHECK(cudaStreamCreateWithPriority(&handle, cudaStreamNonBlocking, priority));
    return getStreamFromExternal(handle, 0);
}

CUDAStream getStreamFromPool(bool is_urgent, DeviceIndex) { return getStreamFromPool(-is_urgent); }
CUDAStream getDefaultCUDAStream(DeviceIndex) { return getStreamFromExternal(nullptr, 0); }
CUDAStream getCurrentCUDAStream(DeviceIndex) {
    return getStreamFromExternal(refnetCurrentStream(), 0);
}
void setCurrentCUDAStream(CUDAStream stream) { refnetSetCurrentStream(stream); }

cudaStream_t CUDAStream::stream() const { return reinterpret_cast<cudaStream_t>(id()); }
bool CUDAStream::query() const { return cudaStreamQuery(stream()) == cudaSuccess; }
void CUDAStream::synchronize() const { C10_CUDA_CHECK(cudaStreamSynchronize(stream())); }

}  // namespace c10::cuda

namespace c10::impl {

// For `at::DeviceGuard`. Registering CUDA's guard would make all of PyTorch look for a real card.
const DeviceGuardImplInterface* getDeviceGuardImpl(DeviceType type) {
    static const cuda::impl::CUDAGuardImpl card;
    return type == kCUDA ? &card : getRegisteredGuardImpl(type);
}

}  // namespace c10::impl

namespace torch::cuda {

bool is_available() { return true; }
c10::DeviceIndex device_count() { return 1; }
void synchronize(int64_t) { c10::cuda::device_synchronize(); }

}  // namespace torch::cuda
