// A stand-in for a GPU: the entry points of CUDA's driver and runtime, cuBLAS and NCCL that torch,
// Triton and cuda-bindings call. It keeps their rules and counts their work, and computes nothing.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A function of any signature that has nothing to do.
#define SUCCEEDS(name)                      \
  int succeeds_##name(void) __asm__(#name); \
  int succeeds_##name(void) { return 0; }

#define TRY(call) \
  for (int error_ = (call); error_;) return error_

// Holds the one lock, which is recursive, until the end of the block.
#define LOCKED \
  __attribute__((cleanup(unlock), unused)) int locked_ = pthread_mutex_lock(&the_lock)

enum { MOST_GPUS = 8, MOST_SHARED_BYTES = 227 << 10 };
#define GPU_BYTES (80ul << 30)

// standin/ledger.py has the same names, in the same order.
typedef enum { KERNELS, GRAPHS, COPIES, MEMSETS, CAPTURED, CAPTURES, MODULES, WAITS, KINDS } Kind;
extern long standin_counts[KINDS];

#pragma GCC visibility push(hidden)

extern pthread_mutex_t the_lock;
static inline void unlock(int *) { pthread_mutex_unlock(&the_lock); }

// devices.c
int gpu_count(void);
int current_gpu(void);
int refuse(int error, const char *why);  // says why on stderr, and returns the error
int noted(int error);                    // keeps it for cudaGetLastError, and returns it

// memory.c
bool gpu_can_reach(const void *address);  // for work that is about to be queued

// streams.c
int enqueue(CUstream stream, Kind kind, const char *name);
void hold_while_captured(CUstream stream, int *holders);  // adds one, until the graph is destroyed
void need_at_replay(const bool *freed);  // if this thread is capturing
int unsafe_in_capture(const char *why);
int wait_for_gpu(const char *why);

// kernels.c
void count_launch(Kind kind, const char *name);

#pragma GCC visibility pop
