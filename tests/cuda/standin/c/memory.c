// Device memory, pinned memory and copies.
//
// Device memory is address space with nothing behind it: it costs no RAM, and the host crashes if it touches it,
// as it would beside a card. What is written to it is dropped, and reading it gives zeros.
#include "standin.h"
#include <sys/mman.h>

#define GRANULE (2UL << 20)
#define OUTSIDE_TORCH_BYTES (2UL << 30)  // the context and NCCL's buffers
#define DEVICE_BYTES_S 1.3e12
#define HOST_LINK_BYTES_S 25e9
#define MOST_RANGES 65536

typedef struct {
    char *start;
    size_t bytes;
    enum cudaMemoryType type;
} Range;

static Range ranges[MOST_RANGES];
static int ranges_used;
static size_t used_bytes = OUTSIDE_TORCH_BYTES;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

// Ranges of addresses

static void *remember(void *start, size_t bytes, enum cudaMemoryType type) {
    LOCKED(&mutex);
    if (ranges_used == MOST_RANGES) {
        fputs("The CUDA stand-in has run out of ranges. Raise MOST_RANGES.\n", stderr);
        abort();
    }
    ranges[ranges_used++] = (Range){start, bytes, type};
    return start;
}

// Returns the range's size.
static size_t forget(void *start) {
    LOCKED(&mutex);
    for (int i = 0; i < ranges_used; i++) {
        if (ranges[i].start != start) continue;
        size_t bytes = ranges[i].bytes;
        ranges[i] = ranges[--ranges_used];
        return bytes;
    }
    return 0;
}

static enum cudaMemoryType type_of(const void *pointer) {
    LOCKED(&mutex);
    for (int i = 0; i < ranges_used; i++)
        if ((size_t)((char *)pointer - ranges[i].start) < ranges[i].bytes) return ranges[i].type;
    return cudaMemoryTypeUnregistered;
}

// Addresses only grow. The caching allocator breaks ties by address, so the kernel's choice would vary its counts.
static void *reserve_device_addresses(size_t bytes) {
    static uintptr_t next = 1UL << 44;
    void *start = (void *)__atomic_fetch_add(&next, (bytes / GRANULE + 1) * GRANULE, __ATOMIC_RELAXED);
    return remember(start, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){type_of(pointer), current_device(), (void *)pointer, (void *)pointer};
    return cudaSuccess;
}

// Triton's launchers ask for the device pointer, to refuse a tensor that is on the host.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
    *(CUdeviceptr *)value = pointer;
    return type_of((void *)pointer) == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Device memory. A process has one card's worth, whichever devices it uses.

static bool take(size_t bytes) {
    LOCKED(&mutex);
    if (bytes > CARD_BYTES - used_bytes) return false;
    used_bytes += bytes;
    count(1, "mallocs");
    return true;
}

static void give_back(size_t bytes) {
    LOCKED(&mutex);
    used_bytes -= bytes;
    count(1, "frees");
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    cudaSetDevice(current_device());  // It opens a context, if there is none.
    if (!take(bytes)) return fail(cudaErrorMemoryAllocation);
    return *pointer = reserve_device_addresses(bytes), cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    if (!pointer) return cudaSuccess;
    drain_device();
    give_back(forget(pointer));
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return *free_bytes = CARD_BYTES - used_bytes, *total_bytes = CARD_BYTES, cudaSuccess;
}

// Expandable segments reserve addresses first, and then put memory behind them. A handle is its own size.

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    return *start = (CUdeviceptr)reserve_device_addresses(bytes), CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) { return forget((void *)start), CUDA_SUCCESS; }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    return *handle = bytes, take(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return give_back(handle), CUDA_SUCCESS; }

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    return *bytes = GRANULE, CUDA_SUCCESS;
}

// Pinned memory is real, but takes RAM only where it is touched.

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned flags) {
    count(bytes, "pinned_bytes");
    remember(pointer, bytes, cudaMemoryTypeHost);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *pointer) { return forget(pointer), cudaSuccess; }

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    *pointer = mmap(NULL, bytes ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *pointer == MAP_FAILED ? fail(cudaErrorMemoryAllocation) : cudaHostRegister(*pointer, bytes, flags);
}

cudaError_t cudaFreeHost(void *pointer) { return munmap(pointer, forget(pointer) ?: 1), cudaSuccess; }

// Copies

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    bool to_device = type_of(to) == cudaMemoryTypeDevice, from_device = type_of(from) == cudaMemoryTypeDevice;
    if (!to_device && from_device) memset(to, 0, bytes);
    if (!to_device && !from_device) memmove(to, from, bytes);
    count(bytes, "memcpy_bytes/%s", !to_device ? "to_host" : from_device ? "on_device" : "to_device");
    enqueue(stream, "memcpy", bytes / (to_device && from_device ? DEVICE_BYTES_S : HOST_LINK_BYTES_S));
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, bytes, kind, NULL);
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    return enqueue(stream, "memset", 0), cudaSuccess;
}
