// cuBLAS and cuBLASLt. A product's FLOPs are counted by the type of its inputs.
#include "standin.h"
#include <cublasLt.h>

#define OK CUBLAS_STATUS_SUCCESS

struct cublasContext {
    cudaStream_t stream;
};

typedef struct {
    const char *name;
    int bytes;
    double flops_s;  // for the virtual clock
} Type;

static Type describe(cudaDataType type) {
    switch (type) {
    case CUDA_R_8F_E4M3:
    case CUDA_R_8F_E5M2: return (Type){"fp8", 1, 1260e12};
    case CUDA_R_16BF: return (Type){"bf16", 2, 700e12};
    case CUDA_R_16F: return (Type){"fp16", 2, 700e12};
    case CUDA_R_32F: return (Type){"fp32", 4, 50e12};
    case CUDA_R_64F: return (Type){"fp64", 8, 50e12};
    default: return (Type){"other", 1, 700e12};
    }
}

// The fastest kernels load 16 bytes at a time, so every column of every matrix in a batch must start at a multiple.
static bool is_aligned(const void *start, cudaDataType type, int64_t leading, int64_t batch_stride) {
    int bytes = describe(type).bytes;
    return ((uintptr_t)start | leading * bytes | batch_stride * bytes) % 16 == 0;
}

static cublasStatus_t multiply(cudaStream_t stream, cudaDataType inputs, double multiplications, bool aligned) {
    Type type = describe(inputs);
    count(2 * multiplications, "matmul_flops/%s", type.name);
    if (!aligned) count(2 * multiplications, "misaligned_flops/%s", type.name);
    enqueue(stream, "matmul", 2 * multiplications / type.flops_s);
    return OK;
}

// cuBLAS

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) { return *handle = calloc(1, sizeof **handle), OK; }
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) { return handle->stream = stream, OK; }
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) { return *mode = CUBLAS_DEFAULT_MATH, OK; }

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                          int n, int k, const void *alpha, const void *a, cudaDataType type_a, int lda,
                                          long long stride_a, const void *b, cudaDataType type_b, int ldb,
                                          long long stride_b, const void *beta, void *c, cudaDataType type_c, int ldc,
                                          long long stride_c, int batch, cublasComputeType_t compute,
                                          cublasGemmAlgo_t algorithm) {
    bool aligned = is_aligned(a, type_a, lda, stride_a) && is_aligned(b, type_b, ldb, stride_b) &&
                   is_aligned(c, type_c, ldc, stride_c);
    return multiply(handle->stream, type_a, (double)batch * m * n * k, aligned);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void *alpha, const void *a, cudaDataType type_a, int lda, const void *b,
                            cudaDataType type_b, int ldb, const void *beta, void *c, cudaDataType type_c, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, type_a, lda, 0, b, type_b, ldb, 0, beta, c,
                                      type_c, ldc, 0, 1, compute, algorithm);
}

cublasStatus_t cublasSgemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                             const float *alpha, const void *a, cudaDataType type_a, int lda, const void *b,
                             cudaDataType type_b, int ldb, const float *beta, void *c, cudaDataType type_c, int ldc) {
    return cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, a, type_a, lda, b, type_b, ldb, beta, c, type_c, ldc, 0, 0);
}

// The older functions have a name for each type.
#define TYPED_PRODUCTS(LETTER, Real, TYPE)                                                                             \
    cublasStatus_t cublas##LETTER##gemmStridedBatched(                                                                 \
        cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const Real *alpha, \
        const Real *a, int lda, long long stride_a, const Real *b, int ldb, long long stride_b, const Real *beta,      \
        Real *c, int ldc, long long stride_c, int batch) {                                                             \
        return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, TYPE, lda, stride_a, b, TYPE, ldb,    \
                                          stride_b, beta, c, TYPE, ldc, stride_c, batch, 0, 0);                        \
    }                                                                                                                  \
    cublasStatus_t cublas##LETTER##gemm_v2(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,      \
                                           int m, int n, int k, const Real *alpha, const Real *a, int lda,             \
                                           const Real *b, int ldb, const Real *beta, Real *c, int ldc) {               \
        return cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, a, TYPE, lda, b, TYPE, ldb, beta, c, TYPE, ldc, 0, 0); \
    }                                                                                                                  \
    cublasStatus_t cublas##LETTER##gemv_v2(cublasHandle_t handle, cublasOperation_t op, int m, int n,                  \
                                           const Real *alpha, const Real *a, int lda, const Real *x, int step_x,       \
                                           const Real *beta, Real *y, int step_y) {                                    \
        return multiply(handle->stream, TYPE, (double)m * n, true);                                                    \
    }                                                                                                                  \
    cublasStatus_t cublas##LETTER##dot_v2(cublasHandle_t handle, int n, const Real *x, int step_x, const Real *y,      \
                                          int step_y, Real *result) {                                                  \
        return multiply(handle->stream, TYPE, n, true);                                                                \
    }
TYPED_PRODUCTS(S, float, CUDA_R_32F)
TYPED_PRODUCTS(D, double, CUDA_R_64F)

cublasStatus_t cublasDotEx(cublasHandle_t handle, int n, const void *x, cudaDataType type_x, int step_x, const void *y,
                           cudaDataType type_y, int step_y, void *result, cudaDataType type_result,
                           cudaDataType compute) {
    return multiply(handle->stream, type_x, n, true);
}

// cuBLASLt, which torch uses for a bias and for fp8

typedef struct {
    cudaDataType type;
    int64_t rows, columns, leading, batch_stride;
    int32_t batch;
} Layout;

size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    Layout *layout = malloc(sizeof *layout);
    *layout = (Layout){type, rows, columns, leading, .batch = 1};
    return *handle = (cublasLtMatrixLayout_t)layout, OK;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle, cublasLtMatrixLayoutAttribute_t attribute,
                                                const void *value, size_t bytes) {
    Layout *layout = (Layout *)handle;
    if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) memcpy(&layout->batch, value, bytes);
    if (attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) memcpy(&layout->batch_stride, value, bytes);
    return OK;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) { return free(handle), OK; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *found) {
    return results[0] = (cublasLtMatmulHeuristicResult_t){0}, *found = 1, OK;
}

static bool is_layout_aligned(const void *start, cublasLtMatrixLayout_t handle) {
    Layout *layout = (Layout *)handle;
    return is_aligned(start, layout->type, layout->leading, layout->batch_stride);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t layout_a, const void *b, cublasLtMatrixLayout_t layout_b,
                              const void *beta, const void *c, cublasLtMatrixLayout_t layout_c, void *d,
                              cublasLtMatrixLayout_t layout_d, const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    Layout *left = (Layout *)layout_a, *result = (Layout *)layout_d;
    bool aligned = is_layout_aligned(a, layout_a) && is_layout_aligned(b, layout_b) && is_layout_aligned(d, layout_d);
    // Transposed or not, the left matrix has m * k elements.
    return multiply(stream, left->type, (double)result->batch * left->rows * left->columns * result->columns, aligned);
}
