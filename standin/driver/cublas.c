// cuBLAS, whose every matmul counts as one kernel. The real one sometimes launches two.
#include "standin.h"

enum { NOT_INITIALIZED = 1, EXECUTION_FAILED = 13 };

typedef struct {
  CUstream stream;
} Handle;

static int matmul(CUstream stream) {
  return enqueue(stream, KERNELS, "cuBLAS matmul") ? EXECUTION_FAILED : 0;
}

int cublasCreate_v2(Handle **handle) {
  if (unsafe_in_capture("cuBLAS sets itself up during a capture")) return NOT_INITIALIZED;
  return *handle = calloc(1, sizeof **handle), 0;
}

int cublasSetStream_v2(Handle *handle, CUstream stream) { return handle->stream = stream, 0; }
int cublasGetMathMode(Handle *, int *mode) { return *mode = 0, 0; }
int cublasGetPointerMode_v2(Handle *, int *mode) { return *mode = 0, 0; }
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetWorkspace_v2)

#define MATMUL(name) \
  int name(Handle *handle) { return matmul(handle->stream); }

MATMUL(cublasDotEx)
MATMUL(cublasGemmEx)
MATMUL(cublasGemmStridedBatchedEx)
MATMUL(cublasSdot_v2)
MATMUL(cublasSgemmEx)
MATMUL(cublasSgemmStridedBatched)
MATMUL(cublasSgemm_v2)
MATMUL(cublasSgemv_v2)
MATMUL(cublasDdot_v2)
MATMUL(cublasDgemmStridedBatched)
MATMUL(cublasDgemm_v2)
MATMUL(cublasDgemv_v2)

// cuBLASLt's descriptors need no GPU, so those are the real library's.

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int,
                                   void *, int *found) {
  return *found = 1, 0;
}

int cublasLtMatmul(void *, void *, void *, void *, void *, void *, void *, void *, void *, void *,
                   void *, void *, void *, void *, size_t, CUstream stream) {
  return matmul(stream);
}
