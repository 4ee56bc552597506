// Streams and events, in virtual time.
//
// On a card the host runs ahead of the device, and a block that another stream has used stays reserved until that
// stream's event completes. So events must complete late here too. The host and each stream have a clock, which
// only launches and waits advance: the counts do not depend on how busy this machine is. The times are no benchmark.
#include "standin.h"

#define LAUNCH_S 15e-6
#define QUEUE_LENGTH 1024  // The host blocks once this many launches are pending.
#define POLLS_OF_A_WAIT 1000

struct CUstream_st {
    double done_at;
};
struct CUevent_st {
    double done_at;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static double host_now, device_done_at, pending[QUEUE_LENGTH];
static unsigned launches;
static struct CUstream_st default_stream;

// books.py sets this, to learn which line of Python waits.
void (*standin_on_wait)(const char *kind);

static double later(double a, double b) { return a > b ? a : b; }

static cudaStream_t resolved(cudaStream_t stream) {
    return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread ? &default_stream : stream;
}

void enqueue(cudaStream_t stream, const char *kind, double seconds) {
    count(1, "launches/%s", kind);
    LOCKED(&mutex);
    double *slot = &pending[launches++ % QUEUE_LENGTH];
    host_now = later(host_now + LAUNCH_S, *slot);
    stream = resolved(stream);
    *slot = stream->done_at = later(stream->done_at, host_now) + seconds;
    device_done_at = later(device_done_at, stream->done_at);
}

// Waiting

static void advance_host(double until) {
    LOCKED(&mutex);
    host_now = later(host_now, until);
}

static cudaError_t wait_until(double time, const char *kind) {
    if (standin_on_wait) standin_on_wait(kind);
    advance_host(time);
    return cudaSuccess;
}

void drain_device(void) { advance_host(device_done_at); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_until(resolved(stream)->done_at, "stream"); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_until(event->done_at, "event"); }
cudaError_t cudaDeviceSynchronize(void) { return wait_until(device_done_at, "device"); }

// torch's NCCL watchdog times collectives by the real clock, which runs on while the virtual one stands still.
static bool is_nccl_watchdog(void) {
    char name[16];
    pthread_getname_np(pthread_self(), name, sizeof name);
    return !strncmp(name, "pt_nccl", 7);
}

// A thread that asks again and again, while nothing is launched, is waiting.
static cudaError_t query(double done_at) {
    static __thread unsigned polls, launches_at_first_poll;
    if (done_at <= host_now || is_nccl_watchdog()) return cudaSuccess;
    if (launches != launches_at_first_poll) polls = 0, launches_at_first_poll = launches;
    if (++polls < POLLS_OF_A_WAIT) return cudaErrorNotReady;
    polls = 0;
    advance_host(done_at);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event->done_at); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(resolved(stream)->done_at); }

// Streams

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return *stream = calloc(1, sizeof **stream), cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { return *priority = 0, cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    LOCKED(&mutex);
    resolved(stream)->done_at = later(resolved(stream)->done_at, event->done_at);
    return cudaSuccess;
}

// CUDA graphs have no stand-in.
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *node_count) {
    return cudaStreamIsCapturing(stream, status);
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = calloc(1, sizeof **event), cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    LOCKED(&mutex);
    event->done_at = later(resolved(stream)->done_at, host_now);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    if (later(start->done_at, end->done_at) > host_now) return fail(cudaErrorNotReady);
    *ms = (end->done_at - start->done_at + 1e-6) * 1e3;  // Never zero: autotuners divide by it.
    return cudaSuccess;
}
