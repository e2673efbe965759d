// The first argument chooses what the program does.
#include <cuda_runtime.h>

#include <string>

#include "expect.h"

extern "C" int cublasCreate_v2(void*);

int main(int argc, char** argv) {
    std::string choice = argv[1];
    for (int i = 2; i < argc; i++) printf("[%s]", argv[i]);
    printf(" %d\n", STATUS);
    int* x;
    cudaGraph_t graph;
    cudaMalloc(&x, 16);
    if (choice == "correct") correct();
    if (choice == "mistakes") return mistakes(), 0;
    if (choice == "device pointer") x[1] = 7;
    if (choice == "graph") cudaGraphCreate(&graph, 0);
    if (choice == "cublas") cublasCreate_v2(nullptr);
    return STATUS;
}
