// Correct uses of the runtime. What each gives is from its reference manual.
#include <cstring>
#include <thread>
#include <vector>

#include "expect.h"

constexpr int N = 4096;

struct Span { int* data; int size; };

__constant__ int weights[2] = {3, 4};
__device__ int total = 10;
__device__ int* stored;
__managed__ int managed = 5;

template <class T> __global__ void add(T* x, int offset, T amount) {
    x[offset + blockIdx.x * blockDim.x + threadIdx.x] += amount;
}
__global__ void add_to_column(int* x, int column) { x[2 * threadIdx.x + column] += 1; }
__global__ void sum(Span x) { atomicAdd(&total, x.data[threadIdx.x % x.size] * weights[1]); }
__global__ void store(int* x) { stored = x ? x : &total; }
__global__ void allocate() { stored = (int*)malloc(4), *stored = 77; }
__global__ void follow(bool frees) { managed = *stored; if (frees) free(stored); }
__global__ void count(int* x) { atomicAdd_system(x, 1); }
__global__ void greet() { printf("from the device\n"); }
__global__ void stage(int* x, int last) {
    extern __shared__ int staged[];
    staged[last] = 8, __syncthreads(), *x = staged[last];
}

template <class T> static T fetch(T* x) {
    T value;
    OK(cudaMemcpy(&value, x, sizeof value, cudaMemcpyDefault));
    return value;
}

static void variables_and_pointers(int* x) {
    int value = 6;
    sum<<<1, 2>>>({x, N});
    OK(cudaMemcpyToSymbol(weights, &value, 4, 4));
    sum<<<1, 1>>>({x, N});
    OK(cudaMemcpyFromSymbol(&value, total, 4));
    EXPECT(value == 10 + 2 * 4 + 6 && managed == 5);

    for (int* target : {x + 9, (int*)nullptr}) {  // A stored pointer is good in a later launch.
        store<<<1, 1>>>(target), follow<<<1, 1>>>(false);
        OK(cudaDeviceSynchronize());
        EXPECT(managed == (target ? 1 : 24));
    }
    int *taken, *asked;  // The host and a kernel know a variable by the same address.
    OK(cudaMemcpyFromSymbol(&taken, stored, sizeof taken));
    OK(cudaGetSymbolAddress((void**)&asked, total));
    EXPECT(taken == asked && fetch(taken) == 24);
    allocate<<<1, 1>>>(), follow<<<1, 1>>>(true);
    OK(cudaDeviceSynchronize());
    EXPECT(managed == 77);
    count<<<1, 2>>>(&managed), __sync_fetch_and_add(&managed, 1);  // Atomics need no waiting.
    OK(cudaDeviceSynchronize());
    EXPECT(managed == 80);
}

static void streams(int* x) {
    cudaStream_t a, b, blocking;
    cudaEvent_t done;
    int* pinned;
    OK(cudaStreamCreateWithFlags(&a, cudaStreamNonBlocking));
    OK(cudaStreamCreateWithFlags(&b, cudaStreamNonBlocking));
    OK(cudaStreamCreate(&blocking));
    OK(cudaEventCreate(&done));
    OK(cudaMallocHost(&pinned, 4 * N));
    for (int half = 0; half < 2; half++) {  // two halves of one array, through one pointer
        add<<<N / 128, 64, 0, half ? b : a>>>(x, half * N / 2, 1);
        int at = half * N / 2;
        OK(cudaMemcpyAsync(pinned + at, x + at, 2 * N, cudaMemcpyDeviceToHost, half ? b : a));
    }
    OK(cudaStreamSynchronize(a));
    EXPECT(pinned[0] == 2);
    OK(cudaEventRecord(done, b));
    while (cudaEventQuery(done) == cudaErrorNotReady) {}
    EXPECT(pinned[N - 1] == 2);

    add_to_column<<<1, 64, 0, a>>>(x, 0), add_to_column<<<1, 64, 0, b>>>(x, 1);
    OK(cudaEventRecord(done, a));
    OK(cudaStreamWaitEvent(b, done));
    add<<<1, 64, 0, b>>>(x, 0, 1);
    OK(cudaStreamSynchronize(b));
    sum<<<1, 32, 0, a>>>({x, N}), sum<<<1, 32, 0, b>>>({x, N});  // Both read, or use atomics.
    OK(cudaDeviceSynchronize());
    add<<<1, 1, 0, blocking>>>(x, 0, 1), add<<<1, 1>>>(x, 0, 1), add<<<1, 1, 0, blocking>>>(x, 0, 1);

    int pageable;  // A copy to pageable memory has finished when it returns.
    OK(cudaMemcpyAsync(&pageable, x, 4, cudaMemcpyDeviceToHost, blocking));
    EXPECT(pageable == 7);
    OK(cudaMemcpyAsync(x, pinned, 4 * N, cudaMemcpyHostToDevice, a));
    EXPECT(pinned[5] == 2);  // Both only read it.
    OK(cudaLaunchHostFunc(a, [](void* p) { *(int*)p = 9; }, pinned));
    OK(cudaStreamSynchronize(a));
    EXPECT(pinned[0] == 9);
    OK(cudaFreeHost(pinned));
    cudaMemsetAsync(x + 1, 0, 4, a);  // The default stream waits for what a blocking one does.
    OK(cudaEventRecord(done, a));
    OK(cudaStreamWaitEvent(blocking, done));
    EXPECT(fetch(x + 1) == 0);
    std::thread([=] { add<<<1, 1>>>(x, 0, 1); }).join();
    EXPECT(fetch(x) == 3);
}

static void pitches() {
    short host[2][2][3] = {{{1, 2, 3}, {4, 5, 6}}, {{7, 8, 9}, {10, 11, 12}}}, back[4][2] = {};
    cudaMemcpy3DParms copy = {};
    copy.extent = make_cudaExtent(6, 2, 2), copy.kind = cudaMemcpyHostToDevice;
    copy.srcPtr = make_cudaPitchedPtr(host, 6, 3, 2);
    OK(cudaMalloc3D(&copy.dstPtr, copy.extent));
    OK(cudaMemcpy3D(&copy));
    auto [rows, pitch, width, height] = copy.dstPtr;
    OK(cudaMemset2D(rows, pitch, 0, 2, 3));
    OK(cudaMemcpy2D(back, 4, rows, pitch, 4, 4, cudaMemcpyDeviceToHost));
    short expected[4][2] = {{0, 2}, {0, 5}, {0, 8}, {10, 11}};
    EXPECT(pitch > 6 && !memcmp(back, expected, sizeof back));
}

static void errors_and_properties(int* x) {
    void* huge;
    EXPECT(cudaMalloc(&huge, 1ull << 50) == cudaErrorMemoryAllocation);
    EXPECT(cudaSetDevice(1) == cudaErrorInvalidDevice);
    EXPECT(cudaPeekAtLastError() == cudaErrorInvalidDevice);
    EXPECT(!strcmp(cudaGetErrorString(cudaGetLastError()), "invalid device ordinal"));
    OK(cudaGetLastError());
    add<<<1, 2048>>>(x, 0, 1);
    EXPECT(cudaGetLastError() == cudaErrorInvalidConfiguration);
    stage<<<1, 1, 65536>>>(x, 16383);
    EXPECT(cudaGetLastError() == cudaErrorInvalidValue);
    OK(cudaFuncSetAttribute(stage, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536));
    stage<<<1, 1, 65536>>>(x, 16383);
    EXPECT(fetch(x) == 8);

    cudaDeviceProp device;
    cudaFuncAttributes kernel;
    cudaPointerAttributes pointer;
    OK(cudaGetDeviceProperties(&device, 0));
    EXPECT(device.major == 8 && device.warpSize == 32 && device.maxThreadsDim[2] == 64);
    EXPECT(device.maxGridSize[1] == 65535 && strstr(device.name, "emulator"));
    int kilohertz;  // Programs divide by it.
    OK(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, 0));
    EXPECT(kilohertz > 0);
    OK(cudaFuncGetAttributes(&kernel, add<int>));
    EXPECT(kernel.numRegs > 0 && kernel.numRegs < 32 && kernel.maxThreadsPerBlock == 1024);
    OK(cudaPointerGetAttributes(&pointer, x + 1));
    EXPECT(pointer.type == cudaMemoryTypeDevice);
    OK(cudaPointerGetAttributes(&pointer, &device));
    EXPECT(pointer.type == cudaMemoryTypeUnregistered);
}

void correct() {
    int* x;
    std::vector<int> ones(N, 1);
    OK(cudaMalloc(&x, 4 * N));
    OK(cudaMemcpy(x, ones.data(), 4 * N, cudaMemcpyHostToDevice));
    variables_and_pointers(x);
    streams(x);
    pitches();
    errors_and_properties(x);

    OK(cudaHostRegister(ones.data(), 4 * N, 0));
    add<<<N / 64, 64>>>(ones.data(), 0, 2);
    greet<<<1, 1>>>();
    printf("before waiting\n");
    OK(cudaHostUnregister(ones.data()));
    printf("%d\n", ones[N / 2]);
}

struct Shape { __device__ virtual int sides() { return 3; } };
__global__ void construct(Shape* shape) { new (shape) Shape; }
void virtual_function(void* room) { construct<<<1, 1>>>((Shape*)room); }
