#include "pool.h"

#include <pthread.h>

#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "waiting.h"

namespace shardline {
namespace {

using namespace std::chrono_literals;

constexpr Index kMaxThreads = 1024;
constexpr auto kSpinning = 20us;  // long enough for most gaps between two ops

// The items dealt to one thread. It takes them from the front, and threads that have run out take
// them from the back. So an op never waits for a thread that has not begun one of its items.
class alignas(64) Hand {
 public:
  void deal(Index first, Index last) { range_.store(join(first, last), std::memory_order_release); }

  std::optional<Index> take(bool from_front) {
    std::uint64_t range = range_.load(std::memory_order_relaxed);
    for (;;) {
      const Index first = range >> 32, last = range & 0xffffffff;
      if (first == last) return std::nullopt;
      const std::uint64_t rest = from_front ? join(first + 1, last) : join(first, last - 1);
      if (range_.compare_exchange_weak(range, rest)) return from_front ? first : last - 1;
    }
  }

  // Here because its thread has just pulled this cache line in.
  std::atomic<std::uint64_t> ticks{0};

 private:
  static std::uint64_t join(std::uint64_t first, std::uint64_t last) { return first << 32 | last; }

  std::atomic<std::uint64_t> range_{0};
};

Hand hands[kMaxThreads];

Index usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

class Pool {
 public:
  explicit Pool(Index size) : size_(size) {}

  Index size() const { return size_; }

  void resize(Index size) {
    if (size == size_) return;
    const std::lock_guard lock(in_use_);
    stopping_ = true;
    announce();
    for (std::thread& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    size_ = size;
  }

  // Declines while another thread's op has the pool.
  bool try_run(Index items, Task task, const void* context) {
    const std::unique_lock lock(in_use_, std::try_to_lock);
    if (!lock) return false;
    const Index size = size_;
    for (Index self = workers_.size() + 1; self < size; ++self) {
      workers_.emplace_back([this, self] { serve(self); });
    }
    task_ = task;
    context_ = context;
    unfinished_.store(items, std::memory_order_relaxed);
    for (Index i = 0; i < size; ++i) {
      hands[i].deal(ceil_div(items * i, size), ceil_div(items * (i + 1), size));
    }
    announce();
    work(0);
    wait(finished_, [&] { return unfinished_ == 0; });
    return true;
  }

 private:
  template <class Ready>
  static void wait(Bell& bell, Ready ready) {
    if (poll_until(ready, kSpinning)) return;
    while (!ready()) bell.sleep_unless(ready);
  }

  void announce() {
    ++announcements_;
    announced_.ring();
  }

  void serve(Index self) {
    pthread_setname_np(pthread_self(), "shardline-pool");
    for (;;) {
      const std::uint64_t seen = announcements_;
      if (stopping_) return;
      work(self);
      wait(announced_, [&] { return announcements_ != seen; });
    }
  }

  // The task is read only after taking an item: the op cannot end until that item is reported.
  // Nor can it be unwound while other threads are in it, so a task that throws ends the process.
  void work(Index self) noexcept {
    const Index size = size_;
    Index done = 0;
    for (Index i = 0; i < size; ++i) {
      while (const auto item = hands[(self + i) % size].take(i == 0)) {
        task_(context_, *item);
        hands[self].ticks.fetch_add(1, std::memory_order_relaxed);
        ++done;
      }
    }
    if (done > 0 && (unfinished_ -= done) == 0) finished_.ring();
  }

  std::mutex in_use_;
  std::vector<std::thread> workers_;

  alignas(64) std::atomic<std::uint64_t> announcements_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<Index> size_;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  Bell announced_;

  alignas(64) std::atomic<Index> unfinished_{0};
  Bell finished_;
};

// Never destroyed, since its threads may outlive main. A forked child has none of them, so it
// starts afresh.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] {
      for (Hand& hand : hands) hand.deal(0, 0);
      current = new Pool(current->size());
    });
    return new Pool(usable_cores());
  }();
  return *current;
}

}  // namespace

void set_threads(Index count) {
  if (count < 1 || count > kMaxThreads) {
    throw std::invalid_argument("the thread count must be from 1 to " +
                                std::to_string(kMaxThreads));
  }
  pool().resize(count);
}

Index thread_count() { return pool().size(); }

std::uint64_t ticks() {
  std::uint64_t total = 0;
  for (const Hand& hand : hands) total += hand.ticks.load(std::memory_order_relaxed);
  return total;
}

void tick() { hands[0].ticks.fetch_add(1, std::memory_order_relaxed); }

void run_items(Index items, Task task, const void* context) {
  if (items > 1 && thread_count() > 1 && pool().try_run(items, task, context)) return;
  for (Index item = 0; item < items; ++item) {
    task(context, item);
    tick();
  }
}

}  // namespace shardline
