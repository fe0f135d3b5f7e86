// Kernel launches, from torch through the runtime and from Triton through the driver.
#include "standin.h"

#include <search.h>

enum { REMEMBERED = 4096, MOST_THREADS = 1024 };

typedef struct CUfunc_st {
  const void *address;  // of the host function that stands for one of torch's
  const char *name;
  int gpu;  // on which one of Triton's was loaded
} Kernel;

long standin_counts[KINDS];
static const char *names[REMEMBERED];
static long launches;
static void *registered;  // a tree of torch's kernels, by address

void count_launch(Kind kind, const char *name) {
  standin_counts[kind]++;
  names[launches++ % REMEMBERED] = name;
}

const char *standin_launch_name(long number) { return names[number % REMEMBERED]; }

static int launch(const char *name, dim3 grid, dim3 block, size_t shared, CUstream stream) {
  size_t threads = (size_t)block.x * block.y * block.z;
  bool grid_fits = grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535;
  if (!grid_fits || !threads || threads > MOST_THREADS || shared > MOST_SHARED_BYTES)
    return refuse(cudaErrorInvalidValue, "a launch's grid, block or shared memory is out of range");
  return enqueue(stream, KERNELS, name);
}

// The runtime, with what nvcc turns `kernel<<<...>>>` into

static int by_address(const void *first, const void *second) {
  const Kernel *a = first, *b = second;
  return (a->address > b->address) - (a->address < b->address);
}

void __cudaRegisterFunction(void **, const void *address, char *, const char *name) {
  LOCKED;
  Kernel *kernel = malloc(sizeof *kernel);
  *kernel = (Kernel){address, name};
  tsearch(kernel, &registered, by_address);
}

static __thread cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, CUstream stream) {
  return pushed = (cudaLaunchConfig_t){grid, block, shared, stream}, 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, CUstream *stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim;
  return *shared = pushed.dynamicSmemBytes, *stream = pushed.stream, 0;
}

int __cudaGetKernel(const void **kernel, const void *address) { return *kernel = address, 0; }

cudaError_t cudaLaunchKernel(const void *address, dim3 grid, dim3 block, void **, size_t shared,
                             CUstream stream) {
  LOCKED;
  Kernel **found = tfind(&(Kernel){address}, &registered, by_address);
  return noted(launch(found ? (*found)->name : "kernel", grid, block, shared, stream));
}

__typeof__(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *address, void **) {
  return cudaLaunchKernel(address, how->gridDim, how->blockDim, NULL, how->dynamicSmemBytes,
                          how->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *about, const void *) {
  *about = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = MOST_THREADS, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
  return *blocks = 2, 0;
}

SUCCEEDS(cudaFuncSetAttribute)

// The driver

CUresult cuModuleLoadData(CUmodule *module, const void *) {
  LOCKED;
  return *module = (CUmodule)++standin_counts[MODULES], 0;
}

CUresult cuModuleGetFunction(Kernel **kernel, CUmodule, const char *name) {
  *kernel = malloc(sizeof **kernel);
  return **kernel = (Kernel){.name = strdup(name), .gpu = current_gpu()}, 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, Kernel *) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0, 0;
}

CUresult cuLaunchKernel(Kernel *kernel, unsigned x, unsigned y, unsigned z, unsigned wide,
                        unsigned high, unsigned deep, unsigned shared, CUstream stream, void **,
                        void **) {
  if (kernel->gpu != current_gpu())
    return refuse(CUDA_ERROR_INVALID_HANDLE, "a kernel that was loaded on another GPU");
  return launch(kernel->name, (dim3){x, y, z}, (dim3){wide, high, deep}, shared, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *how, Kernel *kernel, void **, void **) {
  return cuLaunchKernel(kernel, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX,
                        how->blockDimY, how->blockDimZ, how->sharedMemBytes, how->hStream, NULL,
                        NULL);
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, Kernel *, const CUlaunchConfig *) {
  return *clusters = 1, 0;
}

SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuTensorMapEncodeTiled)
