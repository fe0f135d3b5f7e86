// Streams, events and graphs, with the rules of stream capture from CUDA's programming guide.
// Nothing here is ever freed, so that the use of what was destroyed can be refused.
#include "standin.h"

#include <time.h>

// Work is done this long after it was queued, or once the host has waited for it.
// So code that reads an event's time without waiting fails here too.
enum { LAG_NANOSECONDS = 1000000 };

typedef struct CUstream_st Stream;
typedef struct CUevent_st Event;
typedef struct CUgraph_st Graph;

typedef struct Link {
  void *item;
  struct Link *next;
} Link;

struct CUstream_st {
  int gpu;
  Graph *capture;
  long captured, joined;  // how much it has captured, and how much of that others have waited for
};

struct CUevent_st {
  int gpu;
  bool timed, destroyed;
  long recorded;  // when, or zero
  Graph *capture;
  Stream *stream;
  long captured;  // by that stream, before this event
};

struct CUgraph_st {
  unsigned long long id;
  enum cudaStreamCaptureMode mode;
  pthread_t thread;
  Stream *origin;
  bool spoiled;
  int references;  // the graph itself, and each executable made from it
  size_t nodes;
  Link *streams, *events, *holders, *memory;
  Graph *next;  // of the captures under way
};

static Stream default_streams[MOST_GPUS];
static Graph *captures;
static long last_wait;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000l + time.tv_nsec;
}

static void push(Link **list, void *item) {
  Link *link = malloc(sizeof *link);
  *link = (Link){item, *list};
  *list = link;
}

static bool is_default(Stream *stream) { return stream <= cudaStreamPerThread; }

static Stream *resolve(Stream *stream) {
  if (!is_default(stream)) return stream;
  int gpu = current_gpu();
  return default_streams[gpu].gpu = gpu, &default_streams[gpu];
}

static int spoil(Graph *capture, int error, const char *why) {
  return capture->spoiled = true, refuse(error, why);
}

static int add_node(Stream *stream) {
  if (stream->capture->spoiled)
    return refuse(cudaErrorStreamCaptureInvalidated, "an earlier error spoiled this capture");
  return stream->capture->nodes++, stream->captured++, 0;
}

int enqueue(Stream *stream, Kind kind, const char *name) {
  LOCKED;
  stream = resolve(stream);
  if (kind == KERNELS && stream->gpu != current_gpu())
    return refuse(cudaErrorInvalidResourceHandle, "a launch on another GPU's stream");
  if (!stream->capture) return count_launch(kind, name), 0;
  if (kind == GRAPHS)
    return spoil(stream->capture, cudaErrorStreamCaptureUnsupported, "a replay during a capture");
  return standin_counts[CAPTURED]++, add_node(stream);
}

void hold_while_captured(Stream *stream, int *holders) {
  LOCKED;
  Graph *capture = resolve(stream)->capture;
  if (capture) push(&capture->holders, holders), ++*holders;
}

void need_at_replay(const bool *freed) {
  Graph *capture = captures;
  while (capture && !pthread_equal(capture->thread, pthread_self())) capture = capture->next;
  if (!capture) return;
  for (Link *link = capture->memory; link; link = link->next)
    if (link->item == freed) return;
  push(&capture->memory, (void *)freed);
}

int unsafe_in_capture(const char *why) {
  LOCKED;
  if (thread_mode == cudaStreamCaptureModeRelaxed) return 0;
  for (Graph *capture = captures; capture; capture = capture->next) {
    bool own = pthread_equal(capture->thread, pthread_self());
    bool global = capture->mode == cudaStreamCaptureModeGlobal && capture->mode == thread_mode;
    if (global || (own && capture->mode != cudaStreamCaptureModeRelaxed))
      return spoil(capture, cudaErrorStreamCaptureUnsupported, why);
  }
  return 0;
}

int wait_for_gpu(const char *why) {
  LOCKED;
  TRY(unsafe_in_capture(why));
  return standin_counts[WAITS]++, last_wait = now(), 0;
}

// Streams

cudaError_t cudaStreamCreateWithPriority(Stream **stream, unsigned, int) {
  *stream = calloc(1, sizeof **stream);
  return (*stream)->gpu = current_gpu(), 0;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return *least = 0, *greatest = -5, 0;
}

SUCCEEDS(cudaStreamDestroy)

cudaError_t cudaStreamSynchronize(Stream *stream) {
  LOCKED;
  const char *why = "waiting for a stream during a capture";
  Graph *capture = resolve(stream)->capture;
  if (capture) return noted(spoil(capture, cudaErrorStreamCaptureUnsupported, why));
  return noted(wait_for_gpu(why));
}

cudaError_t cudaStreamQuery(Stream *stream) { return cudaStreamSynchronize(stream); }
cudaError_t cudaDeviceSynchronize(void) { return noted(cuCtxSynchronize()); }

CUresult cuCtxSynchronize(void) {
  LOCKED;
  const char *why = "waiting for the GPU during a capture";  // by any thread, in any mode
  for (Graph *capture = captures; capture; capture = capture->next)
    if (capture->origin->gpu == current_gpu())
      return spoil(capture, cudaErrorStreamCaptureUnsupported, why);
  return wait_for_gpu(why);
}

cudaError_t cudaStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  LOCKED;
  stream = resolve(stream);
  Graph *capture = event->capture;
  if (!capture) {
    if (!stream->capture || !event->recorded) return 0;
    if (flags & cudaEventWaitExternal) return noted(add_node(stream));
    return noted(spoil(stream->capture, cudaErrorStreamCaptureIsolation,
                       "a capture waits for an event from outside it"));
  }
  if (event->stream->capture != capture)
    return noted(refuse(cudaErrorCapturedEvent, "waiting for an event of a finished capture"));
  if (stream->capture && stream->capture != capture)
    return noted(spoil(capture, cudaErrorStreamCaptureMerge, "one capture waits for another"));
  if (stream == &default_streams[stream->gpu])
    return noted(spoil(capture, cudaErrorStreamCaptureImplicit, "capturing the default stream"));
  if (!stream->capture) stream->capture = capture, push(&capture->streams, stream);
  if (stream != event->stream && event->captured > event->stream->joined)
    event->stream->joined = event->captured;
  return 0;
}

// Events

cudaError_t cudaEventCreateWithFlags(Event **event, unsigned flags) {
  *event = malloc(sizeof **event);
  **event = (Event){.gpu = current_gpu(), .timed = !(flags & cudaEventDisableTiming)};
  return 0;
}

cudaError_t cudaEventCreate(Event **event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(Event *event) { return event->destroyed = true, 0; }

cudaError_t cudaEventRecordWithFlags(Event *event, Stream *stream, unsigned flags) {
  LOCKED;
  stream = resolve(stream);
  if (event->gpu != stream->gpu)
    return noted(refuse(cudaErrorInvalidResourceHandle, "an event on another GPU's stream"));
  if (flags & cudaEventRecordExternal) {  // a node, which records it at each replay
    if (!stream->capture)
      return noted(refuse(cudaErrorIllegalState, "an external record outside a capture"));
    return push(&stream->capture->events, event), noted(add_node(stream));
  }
  event->recorded = now(), event->capture = stream->capture;
  event->stream = stream, event->captured = stream->captured;
  return 0;
}

cudaError_t cudaEventRecord(Event *event, Stream *stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

static int check_readable(Event *event) {
  if (event->capture)
    return spoil(event->capture, cudaErrorCapturedEvent, "reading an event of a capture");
  return unsafe_in_capture("reading an event during a capture");
}

cudaError_t cudaEventQuery(Event *event) {
  LOCKED;
  TRY(noted(check_readable(event)));
  bool done = event->recorded <= last_wait || event->recorded + LAG_NANOSECONDS <= now();
  return done ? 0 : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(Event *event) {
  return noted(check_readable(event) ?: wait_for_gpu("waiting for an event during a capture"));
}

cudaError_t cudaEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  TRY(noted(cudaEventQuery(start) ?: cudaEventQuery(end)));
  if (!start->timed || !end->timed || !start->recorded || !end->recorded)
    return noted(refuse(cudaErrorInvalidResourceHandle, "timing an event that has no time"));
  return *milliseconds = (end->recorded - start->recorded) / 1e6, 0;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  return *mode = __atomic_exchange_n(&thread_mode, *mode, __ATOMIC_RELAXED), 0;
}

cudaError_t cudaStreamBeginCapture(Stream *stream, enum cudaStreamCaptureMode mode) {
  LOCKED;
  if (is_default(stream))
    return noted(refuse(cudaErrorStreamCaptureUnsupported, "capturing the default stream"));
  if (stream->capture) return noted(refuse(cudaErrorIllegalState, "a capture within a capture"));
  Graph *graph = malloc(sizeof *graph);
  *graph = (Graph){++standin_counts[CAPTURES], mode, pthread_self(), stream, .references = 1};
  graph->next = captures;
  return captures = stream->capture = graph, 0;
}

cudaError_t cudaStreamEndCapture(Stream *stream, Graph **captured) {
  LOCKED;
  Graph *graph = resolve(stream)->capture, **place = &captures;
  if (!graph || graph->origin != stream)
    return noted(refuse(cudaErrorIllegalState, "ending a capture that this stream did not begin"));
  while (*place != graph) place = &(*place)->next;
  *place = graph->next, stream->capture = NULL, stream->joined = stream->captured;
  int error = graph->spoiled ? cudaErrorStreamCaptureInvalidated : 0;
  for (Link *link = graph->streams; link; link = link->next) {
    Stream *branch = link->item;
    if (!error && branch->joined < branch->captured)
      error = refuse(cudaErrorStreamCaptureUnjoined, "a stream never rejoined its capture");
    branch->capture = NULL, branch->joined = branch->captured;
  }
  if (error) cudaGraphDestroy(graph);
  return *captured = error ? NULL : graph, noted(error);
}

cudaError_t cudaStreamGetCaptureInfo(Stream *stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, Graph **graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  Graph *capture = resolve(stream)->capture;
  *status = !capture           ? cudaStreamCaptureStatusNone
            : capture->spoiled ? cudaStreamCaptureStatusInvalidated
                               : cudaStreamCaptureStatusActive;
  if (id && capture) *id = capture->id;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return 0;
}

cudaError_t cudaStreamIsCapturing(Stream *stream, enum cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}

cudaError_t cudaGraphGetNodes(Graph *graph, cudaGraphNode_t *, size_t *count) {
  return *count = graph->nodes, 0;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *exec, Graph *graph, unsigned long long) {
  LOCKED;
  return graph->references++, *exec = (cudaGraphExec_t)graph, 0;
}

cudaError_t cudaGraphDestroy(Graph *graph) {
  LOCKED;
  if (--graph->references == 0)
    for (Link *link = graph->holders; link; link = link->next) --*(int *)link->item;
  return 0;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) { return cudaGraphDestroy((Graph *)exec); }

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, Stream *stream) {
  LOCKED;
  TRY(noted(enqueue(stream, GRAPHS, "graph")));
  for (Link *link = ((Graph *)exec)->memory; link; link = link->next)
    if (*(bool *)link->item)
      return noted(refuse(cudaErrorIllegalAddress, "a graph uses memory that was freed"));
  long time = now();
  for (Link *link = ((Graph *)exec)->events; link; link = link->next) {  // the last first
    Event *event = link->item;
    if (event->destroyed)
      return noted(refuse(cudaErrorInvalidValue, "a graph records an event that was destroyed"));
    event->recorded = time--, event->capture = NULL;
  }
  return 0;
}
