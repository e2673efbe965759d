// The calls of CUDA's runtime that take large structs, whose layout only CUDA's headers know.
// Each is written in terms of simpler calls, which Python answers.
#include <cuda_runtime_api.h>

#include <cstring>
#include <iostream>

extern "C" {

const char* refnetDeviceName();
cudaMemoryType refnetMemoryType(const void* pointer);
cudaError_t refnetKernelAttributes(const void* function, size_t* sharedBytes, size_t* localBytes,
                                   int* maxThreads, int* registers, int* maxDynamicSharedBytes);

// For a program that is stopped at a finding, which runs no destructors.
void refnet_flush_cout() { std::cout.flush(); }

static int attribute(cudaDeviceAttr which) {
    int value;
    cudaDeviceGetAttribute(&value, which, 0);
    return value;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
    cudaDeviceProp& is = *p = cudaDeviceProp{};
    if (cudaError_t error = cudaDeviceGetAttribute(&is.warpSize, cudaDevAttrWarpSize, device))
        return error;
    size_t free;
    cudaMemGetInfo(&free, &is.totalGlobalMem);
    std::strcpy(is.name, refnetDeviceName());
    is.major = attribute(cudaDevAttrComputeCapabilityMajor);
    is.minor = attribute(cudaDevAttrComputeCapabilityMinor);
    is.multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    is.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    for (int axis = 0; axis < 3; axis++) {
        is.maxThreadsDim[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
        is.maxGridSize[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
    }
    is.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    is.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    is.regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    is.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    is.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    is.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    is.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    is.totalConstMem = attribute(cudaDevAttrTotalConstantMemory);
    is.memPitch = attribute(cudaDevAttrMaxPitch);
    is.asyncEngineCount = attribute(cudaDevAttrAsyncEngineCount);
    is.concurrentKernels = attribute(cudaDevAttrConcurrentKernels);
    is.streamPrioritiesSupported = attribute(cudaDevAttrStreamPrioritiesSupported);
    is.canMapHostMemory = attribute(cudaDevAttrCanMapHostMemory);
    is.hostRegisterSupported = attribute(cudaDevAttrHostRegisterSupported);
    is.unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
    is.managedMemory = attribute(cudaDevAttrManagedMemory);
    is.concurrentManagedAccess = attribute(cudaDevAttrConcurrentManagedAccess);
    is.memoryPoolsSupported = attribute(cudaDevAttrMemoryPoolsSupported);
    is.cooperativeLaunch = attribute(cudaDevAttrCooperativeLaunch);
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* p, const void* function) {
    cudaFuncAttributes& is = *p = cudaFuncAttributes{};
    is.ptxVersion = is.binaryVersion = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                                       attribute(cudaDevAttrComputeCapabilityMinor);
    return refnetKernelAttributes(function, &is.sharedSizeBytes, &is.localSizeBytes,
                                  &is.maxThreadsPerBlock, &is.numRegs,
                                  &is.maxDynamicSharedSizeBytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* p, const void* pointer) {
    cudaPointerAttributes& is = *p = cudaPointerAttributes{};
    is.type = refnetMemoryType(pointer);
    is.device = is.type == cudaMemoryTypeUnregistered ? cudaInvalidDeviceId : 0;
    if (is.type != cudaMemoryTypeUnregistered) is.devicePointer = const_cast<void*>(pointer);
    if (is.type != cudaMemoryTypeDevice) is.hostPointer = const_cast<void*>(pointer);
    return cudaSuccess;
}

// Its attributes are hints, or else are for clusters, whose instructions the emulator refuses.
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* function, void** args) {
    return cudaLaunchKernel(function, c->gridDim, c->blockDim, args, c->dynamicSmemBytes, c->stream);
}

// Memory of three dimensions is a stack of slices, each with two.

cudaError_t cudaMalloc3D(cudaPitchedPtr* p, cudaExtent extent) {
    p->xsize = extent.width, p->ysize = extent.height;
    return cudaMallocPitch(&p->ptr, &p->pitch, extent.width, extent.height * extent.depth);
}

static char* slice(cudaPitchedPtr p, cudaPos corner, size_t z) {
    return static_cast<char*>(p.ptr) + ((corner.z + z) * p.ysize + corner.y) * p.pitch + corner.x;
}

cudaError_t cudaMemset3D(cudaPitchedPtr p, int byte, cudaExtent extent) {
    cudaError_t error = cudaSuccess;
    for (size_t z = 0; z < extent.depth && !error; z++)
        error = cudaMemset2D(slice(p, {}, z), p.pitch, byte, extent.width, extent.height);
    return error;
}

cudaError_t cudaMemcpy3D(const cudaMemcpy3DParms* c) {
    cudaError_t error = cudaSuccess;
    for (size_t z = 0; z < c->extent.depth && !error; z++)
        error = cudaMemcpy2D(slice(c->dstPtr, c->dstPos, z), c->dstPtr.pitch,
                             slice(c->srcPtr, c->srcPos, z), c->srcPtr.pitch,
                             c->extent.width, c->extent.height, c->kind);
    return error;
}

}  // extern "C"
