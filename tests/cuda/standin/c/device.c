// Devices, contexts and errors: which cards there are, and what an H100 says of itself.
#include "standin.h"
#include <dlfcn.h>

static const struct cudaDeviceProp h100 = {
    .name = CARD_NAME,
    .totalGlobalMem = CARD_BYTES,
    .major = 9,
    .minor = 0,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
    .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 232448,
    .sharedMemPerMultiprocessor = 233472,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .unifiedAddressing = 1,
};

static __thread int device;
static __thread cudaError_t last_error;
static bool is_started, is_forked_after_start;
static bool has_context[MOST_CARDS];

int current_device(void) { return device; }
cudaError_t fail(cudaError_t error) { return last_error = error; }

// Errors

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInsufficientDriver: return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    default: return "an error of the CUDA stand-in";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = cudaGetErrorString((cudaError_t)error);
    return CUDA_SUCCESS;
}

// Starting

static void after_fork(void) { is_forked_after_start = is_started; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

// Fills in the card behind each device, and returns how many there are. The list ends at its first bad entry.
static int visible_cards(int cards[MOST_CARDS]) {
    const char *listed = getenv("CUDA_VISIBLE_DEVICES");
    int found = 0;
    if (!listed) {
        for (; found < card_count(); found++) cards[found] = found;
        return found;
    }
    for (char *end; found < card_count(); listed = end + (*end == ',')) {
        long card = strtol(listed, &end, 10);
        if (end == listed || card < 0 || card >= card_count()) break;
        cards[found++] = card;
    }
    return found;
}

cudaError_t cudaGetDeviceCount(int *devices) {
    int cards[MOST_CARDS];
    *devices = 0;
    if (is_forked_after_start) return fail(cudaErrorInitializationError);
    // A runtime works with any driver of its own major version, or of a later one.
    if (driver_cuda_version() / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
    is_started = true;
    *devices = visible_cards(cards);
    return *devices ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int chosen) {
    int devices;
    cudaError_t error = cudaGetDeviceCount(&devices);
    if (error) return error;
    if (chosen < 0 || chosen >= devices) return fail(cudaErrorInvalidDevice);
    device = chosen;
    if (!has_context[device]) count(1, "contexts/%d", device);
    has_context[device] = true;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *current) { return *current = device, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = driver_cuda_version(), cudaSuccess; }
CUresult cuDriverGetVersion(int *version) { return *version = driver_cuda_version(), CUDA_SUCCESS; }

static CUresult succeed(void) { return CUDA_SUCCESS; }

// torch asks for dozens of the driver's functions at once, and calls few of them.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// Contexts. Nothing looks inside one.

CUresult cuDeviceGet(CUdevice *handle, int index) { return *handle = index, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *handle) { return *handle = device, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)&h100, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice handle) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice handle, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context[handle];
    return CUDA_SUCCESS;
}

// Properties

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    int cards[MOST_CARDS];
    if (index < 0 || index >= visible_cards(cards)) return fail(cudaErrorInvalidDevice);
    *properties = h100;
    properties->uuid.bytes[0] = properties->pciBusID = cards[index] + 1;  // as in nvml.c
    return cudaSuccess;
}

static int attribute_of_h100(enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return h100.major;
    case cudaDevAttrComputeCapabilityMinor: return h100.minor;
    case cudaDevAttrMultiProcessorCount: return h100.multiProcessorCount;
    case cudaDevAttrWarpSize: return h100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return h100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return h100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return h100.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock: return h100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return h100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return h100.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxRegistersPerBlock: return h100.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return h100.regsPerMultiprocessor;
    case cudaDevAttrGlobalMemoryBusWidth: return h100.memoryBusWidth;
    case cudaDevAttrClockRate: return 1980000;  // kHz
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 1;  // Most of the others ask whether something is supported.
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index) {
    return *value = attribute_of_h100(attribute), cudaSuccess;
}

// The driver numbers attributes as the runtime does.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice handle) {
    bool is_fabric = attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
    return *value = is_fabric ? 0 : attribute_of_h100((enum cudaDeviceAttr)attribute), CUDA_SUCCESS;
}
