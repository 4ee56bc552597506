// NCCL. A collective is counted by its kind and its group's size. It moves nothing, so no other rank need exist.
#include "standin.h"
#include <nccl.h>

#define LATENCY_S 20e-6
#define NODE_RANKS 8
#define WITHIN_NODE_BYTES_S 350e9
#define ACROSS_NODES_BYTES_S 250e9

struct ncclComm {
    int ranks, rank;
};

// The real ncclCommSplit learns its group's size by exchanging colours with the other ranks. They may not exist
// here, so hooks.py copies the size from the list of ranks that torch is about to make a group of.
int standin_next_split_ranks;

// Communicators

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) { return memset(id, 1, sizeof *id), ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t error) { return "an error of the NCCL stand-in"; }
const char *ncclGetLastError(ncclComm_t comm) { return "The stand-in was not told the size of a split."; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *ranks) { return *ranks = comm->ranks, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }

static ncclResult_t create(ncclComm_t *comm, int ranks, int rank) {
    *comm = malloc(sizeof **comm);
    **comm = (struct ncclComm){ranks, rank};
    count(1, "communicators/%d", ranks);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
    return create(comm, ranks, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return create(comm, ranks, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int ranks, int rank, int id_count, ncclUniqueId *ids,
                                      ncclConfig_t *config) {
    return create(comm, ranks, rank);
}

// torch's key is the rank within the new group.
ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t *comm, ncclConfig_t *config) {
    if (colour == NCCL_SPLIT_NOCOLOR) return *comm = NULL, ncclSuccess;
    return standin_next_split_ranks ? create(comm, standin_next_split_ranks, key) : ncclInvalidUsage;
}

// Collectives

static int bytes_of(ncclDataType_t type) {
    switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclFloat16:
    case ncclBfloat16: return 2;
    default: return 1;
    }
}

// `elements` is the whole tensor's: what a gather gives, and what a scatter or a reduction takes.
static ncclResult_t collective(const char *kind, double elements, ncclDataType_t type, ncclComm_t comm,
                               cudaStream_t stream) {
    double bytes = elements * bytes_of(type);
    count(1, "collectives/%s/%d/calls", kind, comm->ranks);
    count(bytes, "collectives/%s/%d/bytes", kind, comm->ranks);
    int passes = strcmp(kind, "all_reduce") ? 1 : 2;
    double rate = comm->ranks <= NODE_RANKS ? WITHIN_NODE_BYTES_S : ACROSS_NODES_BYTES_S;
    enqueue(stream, "collective", LATENCY_S + passes * bytes * (comm->ranks - 1) / comm->ranks / rate);
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t each, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return collective("all_gather", each * comm->ranks, type, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t each, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return collective("reduce_scatter", each * comm->ranks, type, comm, stream);
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t each, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    return collective("all_to_all", each * comm->ranks, type, comm, stream);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t elements, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return collective("all_reduce", elements, type, comm, stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t elements, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return collective("reduce", elements, type, comm, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t elements, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return collective("broadcast", elements, type, comm, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t elements, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, elements, type, root, comm, stream);
}

// torch often makes an all-to-all of one send to each rank, between ncclGroupStart and ncclGroupEnd.

static __thread int open_groups;
static __thread struct {
    int peers;
    double bytes;
    ncclComm_t comm;
    cudaStream_t stream;
} sends;

static ncclResult_t flush_sends(void) {
    if (open_groups || !sends.peers) return ncclSuccess;
    const char *kind = sends.peers % sends.comm->ranks ? "send" : "all_to_all";
    collective(kind, sends.bytes, ncclInt8, sends.comm, sends.stream);
    sends.peers = sends.bytes = 0;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) { return open_groups++, ncclSuccess; }
ncclResult_t ncclGroupEnd(void) { return open_groups--, flush_sends(); }

ncclResult_t ncclSend(const void *from, size_t elements, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    sends.peers++;
    sends.bytes += elements * bytes_of(type);
    sends.comm = comm;
    sends.stream = stream;
    return flush_sends();
}

// Its bytes are counted where they are sent.
ncclResult_t ncclRecv(void *to, size_t elements, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return ncclSuccess;
}
