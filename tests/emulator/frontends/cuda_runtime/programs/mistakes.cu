// Each line that ends in a comment has a mistake, and its message has the words of the comment.
#include "expect.h"

constexpr int N = 2048, BYTES = 4 * N;

__constant__ float table[4];

__global__ void fill(float* x) { x[blockIdx.x * blockDim.x + threadIdx.x] = 1; }
__global__ void overrun(float* x) { x[N + 100000] = 1; }  // out of bounds: element 102048 of 'x', which has 2048
__global__ void dangle(float* x) { *x = 1; }  // which was freed at
__global__ void reach(float* x) { x[1] = 1; }  // through 'x', which is a host pointer
__global__ void unwritten(float* x) { x[0] = x[1]; }  // element 1 of 'x', which nothing has written
__global__ void shift(float* x) {
    if (threadIdx.x == 0) x[100] = x[1];
    __syncwarp();
    if (threadIdx.x == 32) x[1] = 2;  // element 1 of 'x' in a race
}
__device__ int counter;
__global__ void rotate() {
    if (threadIdx.x == 0) printf("%.0d", counter);
    __syncwarp();
    if (threadIdx.x == 32) counter = 2;  // element 0 of 'counter' in a race
}

void mistakes() {
    static float host[N + 1];
    float *x, *freed, *pinned, *managed;
    cudaStream_t a, b, destroyed;
    cudaMalloc(&x, BYTES), cudaMalloc(&freed, BYTES), cudaFree(freed);
    cudaMallocHost(&pinned, BYTES), cudaMallocManaged(&managed, BYTES);
    cudaStreamCreate(&a), cudaStreamCreateWithFlags(&b, cudaStreamNonBlocking);
    cudaStreamCreate(&destroyed), cudaStreamDestroy(destroyed);

    unwritten<<<1, 1>>>(x), overrun<<<1, 1>>>(x), dangle<<<1, 1>>>(freed), reach<<<1, 1>>>(host);
    cudaMemset(x, 0, BYTES), shift<<<1, 64>>>(x);

    cudaMemcpy(x, host, BYTES + 4, cudaMemcpyHostToDevice);  // writes out of bounds: 8196 bytes at offset 0
    cudaMemcpy(host, x + 1, BYTES, cudaMemcpyDeviceToHost);  // reads out of bounds: 8192 bytes at offset 4
    cudaMemset(x - 1, 0, 4);  // 4 bytes at offset -4
    cudaMemcpy(x, host, 4, cudaMemcpyDeviceToHost);  // a device pointer as its target
    cudaMemcpy(&x, host, 4, cudaMemcpyHostToDevice);  // a host pointer as its target
    cudaMemcpy(host, freed, 4, cudaMemcpyDeviceToHost);  // as its source, which was freed at
    cudaMemcpyToSymbol(table, host, 20);  // 20 bytes at offset 0 of 'table', which has 16
    cudaMemcpyToSymbol("table", host, 4);  // Pass the variable itself
    cudaFree(freed);  // already freed
    cudaFree(x + 1);  // byte 4 of the device memory
    cudaFree(pinned);  // needs cudaFreeHost
    cudaFree(host);  // not memory that CUDA allocated
    cudaStreamSynchronize(destroyed);  // has been destroyed
    EXPECT(cudaGetLastError() == cudaErrorInvalidResourceHandle);

    cudaDeviceSynchronize();
    fill<<<2, 64, 0, a>>>(x);
    fill<<<2, 64, 0, b>>>(x + 127);  // stream 2 writes bytes 508 to 511
    cudaDeviceSynchronize();
    fill<<<1, 64>>>(x);
    cudaMemcpyAsync(pinned, x, BYTES, cudaMemcpyDeviceToHost, b);  // in a race with kernel fill in the default stream
    cudaStreamSynchronize(a);
    host[0] = pinned[3];  // the host uses byte 12 of the pinned memory
    cudaDeviceSynchronize();
    cudaMemcpyAsync(x, pinned, BYTES, cudaMemcpyHostToDevice, a);
    pinned[0] = 2;  // may still be reading it
    fill<<<N / 64, 64>>>(managed);
    host[0] = managed[N - 1];  // in a race with kernel fill in the default stream, which is asynchronous
    cudaDeviceSynchronize();
    fill<<<1, 1>>>(managed + 5);
    for (int i = 0; i < 5; i++) host[i] = managed[i];
    host[5] = managed[5];  // the host uses byte 20 of the managed memory

    cudaEvent_t event;
    cudaEventCreate(&event), cudaEventRecord(event);
    cudaEventElapsedTime(host, event, event);  // Call cudaEventSynchronize
    cudaMallocAsync(&x, 256, a);
    fill<<<1, 64, 0, b>>>(x);  // in a race with cudaMallocAsync
    rotate<<<1, 64>>>();
    fill<<<0, 64>>>(x);  // The program never asked
}
