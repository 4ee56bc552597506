// Loading and launching kernels. A launch is counted, takes no virtual time, and does nothing.
#include "standin.h"

#define REGISTERS 32
#define THREADS_PER_BLOCK 1024
#define BLOCKS_PER_MULTIPROCESSOR 2

static void *handle;  // of every module and function

// torch's own kernels. nvcc turns `kernel<<<...>>>()` into these calls, which no public header declares.

static __thread cudaStream_t configured_stream;

void **__cudaRegisterFatBinary(void *binary) { return &handle; }
cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) { return *kernel = (void *)function, cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    return configured_stream = stream, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = *block = (dim3){1, 1, 1};
    *shared_bytes = 0;
    *stream = configured_stream;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return enqueue(stream, "aten", 0), cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return enqueue(config->stream, "aten", 0), cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = THREADS_PER_BLOCK, .numRegs = REGISTERS, .binaryVersion = 90, .ptxVersion = 90};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
    return *blocks = BLOCKS_PER_MULTIPROCESSOR, cudaSuccess;
}

// Kernels that are compiled at run time, nearly all by Triton, go through the driver.

CUresult cuModuleLoad(CUmodule *module, const char *path) { return *module = (CUmodule)&handle, CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return cuModuleLoad(module, NULL); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return *function = (CUfunction)&handle, CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return *value = THREADS_PER_BLOCK, CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return *value = REGISTERS, CUDA_SUCCESS;
    default: return *value = 0, CUDA_SUCCESS;
    }
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared_bytes) {
    return *blocks = BLOCKS_PER_MULTIPROCESSOR, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
    return enqueue(stream, "triton", 0), CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    return enqueue(config->hStream, "triton", 0), CUDA_SUCCESS;
}
