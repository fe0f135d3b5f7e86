// Enough of libcuda for the real cuda-bindings to call: a GPU's memory is a memfd.
// DRIVER_FAULT names what goes wrong.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum { PINNED = 1, DESCRIPTOR = 1, ON_DEVICE = 1, READ_WRITE = 3, NATIVE_ATOMICS = 3 };
enum { PAGE = 2 << 20 };

typedef struct { int type, id; } Location;
typedef struct { int type, handle_types; Location location; } Properties;
typedef struct { Location location; int flags; } Access;

static __thread long context;  // the current GPU's index, plus one

static int fault(const char *name) {
  const char *chosen = getenv("DRIVER_FAULT");
  return chosen && !strcmp(chosen, name);
}

static int is_current(Location where) { return where.type == ON_DEVICE && where.id == context - 1; }

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return *function ? OK : NOT_FOUND;
}

int cuInit(unsigned flags) { return OK; }
int cuDeviceGet(int *device, int index) { return *device = index, OK; }
int cuDevicePrimaryCtxRetain(long *out, int device) { return *out = device + 1, OK; }
int cuCtxSetCurrent(long chosen) { return context = chosen, OK; }
int cuCtxSynchronize(void) { return context ? OK : INVALID_CONTEXT; }

int cuDeviceCanAccessPeer(int *can, int source, int target) {
  FILE *log = fopen(getenv("DRIVER_LOG"), "a");
  if (source == 0 && target == 1) fprintf(log, "%d\n", getpid());  // so, a line for each probe
  fclose(log);
  if (fault("crash")) raise(SIGKILL);
  while (fault("hang")) pause();
  return *can = !(fault("one-way") && source > target), OK;
}

int cuDeviceGetP2PAttribute(int *value, int attribute, int source, int target) {
  *value = !fault("pcie");
  return attribute == NATIVE_ATOMICS && source != target ? OK : INVALID_VALUE;
}

int cuMemAddressReserve(void **address, size_t size, size_t alignment, void *at, long flags) {
  *address = mmap(at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return size % PAGE ? INVALID_VALUE : OK;
}

int cuMemCreate(long *handle, size_t size, const Properties *asked, long flags) {
  if (size % PAGE || asked->type != PINNED || asked->handle_types != DESCRIPTOR ||
      !is_current(asked->location))
    return INVALID_VALUE;
  if (fault("full") && asked->location.id == 1) return OUT_OF_MEMORY;
  *handle = memfd_create("gpu-memory", 0);
  return ftruncate(*handle, size) || pwrite(*handle, "not zeroed", 10, 0) < 0;
}

int cuMemExportToShareableHandle(int *fd, long handle, int type, long flags) {
  return *fd = dup(handle), type == DESCRIPTOR ? OK : INVALID_VALUE;
}

int cuMemImportFromShareableHandle(long *handle, long fd, int type) {
  if (fault("no-import")) return INVALID_VALUE;
  return *handle = dup(fd), *handle >= 0 && type == DESCRIPTOR ? OK : INVALID_VALUE;
}

int cuMemMap(void *address, size_t size, size_t offset, long handle, long flags) {
  int sharing = fault("lossy") ? MAP_PRIVATE : MAP_SHARED;
  return mmap(address, size, PROT_NONE, sharing | MAP_FIXED, handle, offset) != address;
}

int cuMemSetAccess(void *address, size_t size, const Access *access, size_t count) {
  if (count != 1 || access->flags != READ_WRITE || !is_current(access->location))
    return INVALID_VALUE;
  return mprotect(address, size, PROT_READ | PROT_WRITE) != 0;
}

int cuMemUnmap(void *address, size_t size) { return mprotect(address, size, PROT_NONE) != 0; }
int cuMemRelease(long handle) { return close(handle) != 0; }
int cuMemAddressFree(void *address, size_t size) { return munmap(address, size) != 0; }
int cuMemsetD8(void *to, unsigned char byte, size_t size) { return memset(to, byte, size), OK; }
int cuMemcpyHtoD(void *to, void *from, size_t size) { return memcpy(to, from, size), OK; }
int cuMemcpyDtoH(void *to, void *from, size_t size) { return memcpy(to, from, size), OK; }
int cuMemcpyDtoD(void *to, void *from, size_t size) { return memcpy(to, from, size), OK; }
