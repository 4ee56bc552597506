// The node that CUDA and NVML both describe. README.md lists the variables.
#include "standin.h"

double setting(const char *variable, double otherwise) {
    const char *text = getenv(variable);
    return text ? atof(text) : otherwise;
}

int card_count(void) {
    int cards = setting("STANDIN_GPUS", 8);
    return cards < MOST_CARDS ? cards : MOST_CARDS;
}

const char *driver_release(void) { return getenv("STANDIN_DRIVER") ?: "580.65.06"; }

// The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
int driver_cuda_version(void) {
    static const struct {
        int branch, cuda;
    } drivers[] = {{590, 13010}, {580, 13000}, {575, 12090}, {570, 12080}, {560, 12060}, {555, 12050},
                   {550, 12040}, {545, 12030}, {535, 12020}, {530, 12010}, {525, 12000}, {520, 11080}};
    for (size_t i = 0; i < sizeof drivers / sizeof *drivers; i++)
        if (atoi(driver_release()) >= drivers[i].branch) return drivers[i].cuda;
    return 11040;
}
