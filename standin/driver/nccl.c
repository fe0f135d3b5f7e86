// NCCL's calls, under torch's real process group. No rank talks to another.
// The real library has a CUDA runtime linked into it, which needs the driver's private interfaces.
#include "standin.h"

// nccl.h needs nothing of these two headers, and they need one that no wheel of torch's has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#include <nccl.h>
#include <unistd.h>

typedef struct ncclComm {
  bool blocking, aborted;
  int polls_left;  // until a non-blocking call is done
  int graphs;      // how many of its calls live in graphs
} Communicator;

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) { return *id = (ncclUniqueId){"stand-in"}, 0; }

ncclResult_t ncclCommInitRankConfig(Communicator **made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  if (rank < 0 || rank >= ranks || strcmp(id.internal, "stand-in"))
    return refuse(ncclInvalidArgument, "NCCL was given a wrong rank or id");
  bool blocking = !config || config->blocking;
  *made = malloc(sizeof **made);
  **made = (Communicator){.blocking = blocking, .polls_left = blocking ? 0 : 2};
  return blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(Communicator *communicator, ncclResult_t *state) {
  LOCKED;
  if (communicator->aborted) return refuse(ncclInvalidArgument, "NCCL was polled after its abort");
  *state = communicator->polls_left ? (communicator->polls_left--, ncclInProgress) : ncclSuccess;
  return 0;
}

static int collective(const char *name, const void *from, void *to, Communicator *communicator,
                      CUstream stream) {
  LOCKED;
  if (communicator->aborted || communicator->polls_left)
    return refuse(ncclInvalidArgument, "NCCL was called before it was ready, or after its abort");
  if (!gpu_can_reach(from) || !gpu_can_reach(to))
    return refuse(ncclInvalidArgument, "NCCL was given memory that the GPU cannot reach");
  if (enqueue(stream, KERNELS, name)) return ncclUnhandledCudaError;
  return hold_while_captured(stream, &communicator->graphs), 0;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t, ncclDataType_t, ncclRedOp_t,
                           Communicator *communicator, CUstream stream) {
  return collective("ncclAllReduce", from, to, communicator, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t, ncclDataType_t,
                           Communicator *communicator, CUstream stream) {
  return collective("ncclAllGather", from, to, communicator, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t, ncclDataType_t, int, Communicator *communicator,
                       CUstream stream) {
  return collective("ncclBcast", buffer, buffer, communicator, stream);
}

// As the real one does, it returns only once no graph holds the communicator.
ncclResult_t ncclCommAbort(Communicator *communicator) {
  while (__atomic_load_n(&communicator->graphs, __ATOMIC_RELAXED)) usleep(1000);
  return communicator->aborted = true, 0;
}

ncclResult_t ncclCommDestroy(Communicator *communicator) { return ncclCommAbort(communicator); }
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
