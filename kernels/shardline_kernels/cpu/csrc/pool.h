// The threads that share an op's work. None exists until an op needs it.
#pragma once

#include <algorithm>

#include "ops.h"

namespace shardline {

// The count includes the thread that calls the op. It starts as the number of usable cores.
void set_threads(Index count);
Index thread_count();

// Grows with each item done and each `tick`, so that a watchdog can tell slow from stuck.
std::uint64_t ticks();
void tick();

using Task = void (*)(const void* context, Index item);
void run_items(Index items, Task task, const void* context);

// Calls `body` with each of 0 to items - 1, and returns when all are done. A thread mostly gets
// consecutive items, so it pays for one item to prefetch the next.
template <class Body>
void parallel_for(Index items, const Body& body) {
  run_items(
      items, [](const void* context, Index item) { (*static_cast<const Body*>(context))(item); },
      &body);
}

// The same for rows of light work, batched so that each item is worth another thread's while.
template <class Body>
void parallel_rows(Index rows, Index width, const Body& body) {
  constexpr Index kItemElements = 8192;
  const Index batch = ceil_div(kItemElements, std::max<Index>(width, 1));
  parallel_for(ceil_div(rows, batch), [&](Index item) {
    for (Index row = item * batch; row < std::min(rows, (item + 1) * batch); ++row) body(row);
  });
}

}  // namespace shardline
