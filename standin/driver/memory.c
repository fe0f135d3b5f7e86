// What cudaMalloc returns is only addresses: writes to it are dropped, a copy from it gives zeros,
// and the host faults if it touches it. Pinned memory is real, and so is what cuMemCreate makes,
// since the peer-access probe sends data through that.
#include "standin.h"

#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GRANULE = 2 << 20, CONTEXT_BYTES = 512 << 20 };

typedef enum { PAGEABLE, PINNED, DEVICE, SHARED } Space;
typedef struct {
  char *start;
  size_t size;
  Space space;
  int gpu;
  bool freed;  // Graphs may still point to it.
} Block;

static void *blocks;  // a tree, by address
static size_t used[MOST_GPUS];

static int compare(const void *first, const void *second) {
  const Block *a = first, *b = second;
  return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static Block block_at(const void *address) {
  LOCKED;
  Block **found = tfind(&(Block){(char *)address, 1}, &blocks, compare);
  return found ? **found : (Block){.space = PAGEABLE};
}

static Block block_in_use(const void *address) {
  LOCKED;
  Block **found = tfind(&(Block){(char *)address, 1}, &blocks, compare);
  if (found) need_at_replay(&(*found)->freed);
  return found ? **found : (Block){.space = PAGEABLE};
}

static void remember(void *start, size_t size, Space space) {
  LOCKED;
  Block *block = malloc(sizeof *block);
  *block = (Block){start, size, space, current_gpu()};
  tsearch(block, &blocks, compare);
  if (space == DEVICE) used[block->gpu] += size;
}

static int forget(void *start, Space space) {
  LOCKED;
  Block **found = tfind(&(Block){start, 1}, &blocks, compare), *block = found ? *found : NULL;
  if (!block || block->start != start || block->space != space)
    return refuse(cudaErrorInvalidValue, "freeing what was not allocated");
  if (space == DEVICE) used[block->gpu] -= block->size;
  tdelete(block, &blocks, compare);
  return block->freed = true, 0;
}

static void *reserve(size_t size, int protection) {
  return mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int allocate(void **start, size_t size, Space space) {
  TRY(unsafe_in_capture("allocating during a capture"));
  if (!size) return *start = NULL, 0;
  *start = reserve(size, space == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE);
  if (*start == MAP_FAILED) return cudaErrorMemoryAllocation;
  return remember(*start, size, space), 0;
}

static int release(void *start, Space space) {
  TRY(unsafe_in_capture("freeing during a capture"));
  if (!start) return 0;
  size_t size = block_at(start).size;
  return forget(start, space) ?: munmap(start, size);
}

static size_t free_bytes(void) { return GPU_BYTES - CONTEXT_BYTES - used[current_gpu()]; }

bool gpu_can_reach(const void *address) { return block_in_use(address).space != PAGEABLE; }

static int check_range(Block block, const void *start, size_t size) {
  if (block.space == PAGEABLE || (char *)start + size <= block.start + block.size) return 0;
  return refuse(cudaErrorInvalidValue, "a copy or memset runs past the end of its allocation");
}

static int copy(void *to, const void *from, size_t size, CUstream stream) {
  Block target = block_in_use(to), source = block_in_use(from);
  TRY(check_range(target, to, size) ?: check_range(source, from, size));
  const char *name = source.space < DEVICE ? "upload" : target.space < DEVICE ? "download" : "copy";
  TRY(enqueue(stream, COPIES, name));
  if (target.space == PAGEABLE) standin_counts[WAITS]++;  // That is never asynchronous.
  if (target.space == DEVICE) return 0;
  return source.space == DEVICE ? memset(to, 0, size) : memmove(to, from, size), 0;
}

static int fill(void *to, int byte, size_t size, CUstream stream) {
  Block target = block_in_use(to);
  if (size && target.space == PAGEABLE)
    return refuse(cudaErrorInvalidValue, "a memset of memory that the GPU cannot reach");
  TRY(check_range(target, to, size) ?: enqueue(stream, MEMSETS, "memset"));
  if (target.space != DEVICE) memset(to, byte, size);
  return 0;
}

static int copy_now(void *to, const void *from, size_t size) {
  return wait_for_gpu("a synchronous copy during a capture") ?: copy(to, from, size, NULL);
}

// The runtime

cudaError_t cudaMalloc(void **start, size_t size) {
  return noted(size > free_bytes() ? cudaErrorMemoryAllocation : allocate(start, size, DEVICE));
}

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned) {
  return noted(allocate(start, size, PINNED));
}

cudaError_t cudaFree(void *start) { return noted(release(start, DEVICE)); }
cudaError_t cudaFreeHost(void *start) { return noted(release(start, PINNED)); }
cudaError_t cudaHostUnregister(void *start) { return noted(forget(start, PINNED)); }

cudaError_t cudaHostRegister(void *start, size_t size, unsigned) {
  return remember(start, size, PINNED), 0;
}

cudaError_t cudaMemGetInfo(size_t *left, size_t *total) {
  return *left = free_bytes(), *total = GPU_BYTES, 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *about, const void *address) {
  Block block = block_at(address);
  *about = (struct cudaPointerAttributes){
      .type = block.space == PAGEABLE ? cudaMemoryTypeUnregistered
              : block.space == PINNED ? cudaMemoryTypeHost
                                      : cudaMemoryTypeDevice,
      .device = block.gpu,
      .devicePointer = block.space == PAGEABLE ? NULL : (void *)address,
      .hostPointer = block.space < DEVICE ? (void *)address : NULL,
  };
  return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind) {
  return noted(copy_now(to, from, size));
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind,
                            cudaStream_t stream) {
  return noted(copy(to, from, size, stream));
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t size,
                                cudaStream_t stream) {
  return noted(copy(to, from, size, stream));
}

cudaError_t cudaMemset(void *to, int byte, size_t size) {
  return noted(cuMemsetD8((CUdeviceptr)to, byte, size));
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) {
  return noted(fill(to, byte, size, stream));
}

// The driver. A handle from cuMemCreate is a memfd, so it outlives its creator as CUDA's does.

// Triton asks this about each tensor that it passes to a kernel.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *(CUdeviceptr *)value = address;
  return !address || gpu_can_reach((void *)address) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

static int check_granules(size_t size) {
  return size && size % GRANULE == 0 ? 0 : refuse(CUDA_ERROR_INVALID_VALUE, "not whole granules");
}

CUresult cuMemGetAllocationGranularity(size_t *granule, const CUmemAllocationProp *,
                                       CUmemAllocationGranularity_flags) {
  return *granule = GRANULE, 0;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  TRY(check_granules(size));
  return *start = (CUdeviceptr)reserve(size, PROT_NONE), 0;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *,
                     unsigned long long) {
  TRY(check_granules(size));
  *handle = memfd_create("gpu-memory", MFD_CLOEXEC);
  return ftruncate(*handle, size) ? CUDA_ERROR_OUT_OF_MEMORY : 0;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType, unsigned long long) {
  return (*(int *)fd = dup(handle)) < 0;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType) {
  return (int)(*handle = dup((long)fd)) < 0;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  TRY(check_granules(size));
  if (mmap((void *)start, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, offset) == MAP_FAILED)
    return CUDA_ERROR_INVALID_VALUE;
  return remember((void *)start, size, SHARED), 0;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *, size_t) {
  return mprotect((void *)start, size, PROT_READ | PROT_WRITE) != 0;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  TRY(forget((void *)start, SHARED));
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  return mmap((void *)start, size, PROT_NONE, flags, -1, 0) == MAP_FAILED;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return close(handle) != 0; }
CUresult cuMemAddressFree(CUdeviceptr start, size_t size) { return !!munmap((void *)start, size); }

CUresult cuMemsetD8(CUdeviceptr to, unsigned char byte, size_t size) {
  return unsafe_in_capture("a synchronous memset during a capture")
             ?: fill((void *)to, byte, size, NULL);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  return copy_now((void *)to, from, size);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  return copy_now(to, (void *)from, size);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return copy_now((void *)to, (void *)from, size);
}
