// NVML: the same cards, idle and healthy. Whatever is not here answers that it is not supported.
#include "standin.h"

// No wheel of torch's brings nvml.h.
typedef enum { OK = 0, NVML_ERROR_INVALID_ARGUMENT = 2, NVML_ERROR_NOT_FOUND = 6 } nvmlReturn_t;
typedef void *nvmlDevice_t;
typedef struct {
    unsigned long long total, free, used;
} nvmlMemory_t;

#define UUID_FORMAT "GPU-%02x000000-0000-0000-0000-000000000000"

// A handle is the card's index plus one, which is also its bus and the first byte of its UUID.
static unsigned number_of(nvmlDevice_t card) { return (uintptr_t)card; }

nvmlReturn_t nvmlInit(void) { return OK; }
nvmlReturn_t nvmlInit_v2(void) { return OK; }
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return OK; }
nvmlReturn_t nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(nvmlReturn_t error) { return "an error of the NVML stand-in"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *text, unsigned room) {
    return snprintf(text, room, "%s", driver_release()), OK;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) { return *version = driver_cuda_version(), OK; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = driver_cuda_version(), OK; }

// Finding a card. NVML ignores CUDA_VISIBLE_DEVICES.

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *cards) { return *cards = card_count(), OK; }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *card) {
    *card = (nvmlDevice_t)(uintptr_t)(index + 1);
    return index < (unsigned)card_count() ? OK : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *card) {
    unsigned number = 0;
    sscanf(uuid, "GPU-%2x", &number);
    return nvmlDeviceGetHandleByIndex_v2(number - 1, card) ? NVML_ERROR_NOT_FOUND : OK;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *card) {
    unsigned number = 0;
    sscanf(address, "%*x:%x", &number);
    return nvmlDeviceGetHandleByIndex_v2(number - 1, card) ? NVML_ERROR_NOT_FOUND : OK;
}

// Readings

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t card, char *text, unsigned room) {
    return snprintf(text, room, CARD_NAME), OK;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t card, char *text, unsigned room) {
    return snprintf(text, room, UUID_FORMAT, number_of(card)), OK;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t card, int *major, int *minor) {
    return *major = 9, *minor = 0, OK;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t card, nvmlMemory_t *memory) {
    return *memory = (nvmlMemory_t){.total = CARD_BYTES, .free = CARD_BYTES}, OK;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t card, int sensor, unsigned *celsius) {
    return *celsius = 30, OK;
}

// torch lists them when it runs out of memory.
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t card, unsigned *found, void *processes) {
    return *found = 0, OK;
}
