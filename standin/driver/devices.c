// H100s, as many as CUDA_VISIBLE_DEVICES names, and how callers find entry points and errors.
#include "standin.h"

#include <dlfcn.h>

pthread_mutex_t the_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static bool active[MOST_GPUS];
static __thread long context;  // the current GPU's index, plus one
static __thread int last_error;
static __thread const char *last_reason = "refused by the stand-in driver";

// The runtime's numbers for attributes are the driver's.
static const int ATTRIBUTES[CU_DEVICE_ATTRIBUTE_MAX] = {
    [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
    [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132,
    [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT32_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = 65535,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 65536,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 48 << 10,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = MOST_SHARED_BYTES,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 228 << 10,
    [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 50 << 20,
    [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1980000,
    [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 2619000,
    [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 5120,
    [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
    [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
    [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = 1,
};
#define ATTRIBUTE(name) ATTRIBUTES[CU_DEVICE_ATTRIBUTE_##name]

int gpu_count(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES") ?: "0";
  int count = *visible && *visible != '-';
  for (; *visible; visible++) count += *visible == ',';
  return count < MOST_GPUS ? count : MOST_GPUS;
}

int current_gpu(void) { return context ? context - 1 : 0; }

static int check_gpu(int gpu) {
  return gpu >= 0 && gpu < gpu_count() ? 0 : refuse(cudaErrorInvalidDevice, "there is no such GPU");
}

int refuse(int error, const char *why) {
  fprintf(stderr, "stand-in driver: error %d: %s\n", error, last_reason = why);
  return error;
}

int noted(int error) { return error ? last_error = error : 0; }

// The runtime

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) { return __atomic_exchange_n(&last_error, 0, __ATOMIC_RELAXED); }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
cudaError_t cudaGetDevice(int *gpu) { return *gpu = current_gpu(), 0; }
SUCCEEDS(cudaDeviceEnablePeerAccess)

cudaError_t cudaGetDeviceCount(int *count) {
  return (*count = gpu_count()) ? 0 : noted(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int gpu) {
  TRY(noted(check_gpu(gpu)));
  return active[gpu] = true, context = gpu + 1, 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
  return noted(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, gpu));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int gpu, int peer) {
  return noted(cuDeviceCanAccessPeer(can, gpu, peer));
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int length, int gpu) {
  return snprintf(id, length, "0000:%02x:00.0", gpu), 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
  TRY(noted(check_gpu(gpu)));
  *properties = (struct cudaDeviceProp){
      .name = "Stand-in for an H100",
      .uuid = {"stand-in GPU"},
      .pciBusID = gpu,
      .totalGlobalMem = GPU_BYTES,
      .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
      .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
      .warpSize = ATTRIBUTE(WARP_SIZE),
      .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxBlocksPerMultiProcessor = ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR),
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, ATTRIBUTE(MAX_GRID_DIM_Y), ATTRIBUTE(MAX_GRID_DIM_Z)},
      .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
      .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = MOST_SHARED_BYTES,
      .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
      .memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
      .unifiedAddressing = 1,
  };
  properties->uuid.bytes[15] = gpu;
  return 0;
}

static int unsupported(void) {
  return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks this entry point");
}

// Torch looks up many that it never calls, and gives up if one is missing.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  cuGetProcAddress(name, function, version, flags, NULL);
  if (!*function) *function = unsupported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

// The driver

SUCCEEDS(cuInit)
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
CUresult cuGetErrorString(CUresult, const char **text) { return *text = last_reason, 0; }
CUresult cuDeviceGetCount(int *count) { return *count = gpu_count(), 0; }
CUresult cuDeviceGet(CUdevice *gpu, int index) { return check_gpu(*gpu = index); }
CUresult cuCtxGetCurrent(CUcontext *current) { return *current = (CUcontext)context, 0; }
CUresult cuCtxSetCurrent(CUcontext chosen) { return context = (long)chosen, 0; }
CUresult cuCtxGetDevice(CUdevice *gpu) { return *gpu = current_gpu(), 0; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *retained, CUdevice gpu) {
  TRY(check_gpu(gpu));
  return active[gpu] = true, *retained = (CUcontext)(gpu + 1l), 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *is_active) {
  TRY(check_gpu(gpu));
  return *flags = 0, *is_active = active[gpu], 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu) {
  return *value = attribute < CU_DEVICE_ATTRIBUTE_MAX ? ATTRIBUTES[attribute] : 0, check_gpu(gpu);
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice gpu, CUdevice peer) {
  return *can = gpu != peer, check_gpu(gpu) ?: check_gpu(peer);
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute, CUdevice gpu, CUdevice peer) {
  if (gpu == peer) return refuse(CUDA_ERROR_INVALID_DEVICE, "a GPU is not its own peer");
  return *value = 1, 0;  // as over NVLink
}

// NVIDIA's own libraries ask for the driver's private interfaces. NVRTC can do without them.
CUresult cuGetExportTable(const void **table, const CUuuid *) {
  return *table = NULL, CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
  char newer[128];
  snprintf(newer, sizeof newer, "%s_v2", name);
  void *self = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(self, newer) ?: dlsym(self, name);
  dlerror();  // Triton would take what is left there for an error of its own.
  if (status) *status = *function ? 0 : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return 0;
}
