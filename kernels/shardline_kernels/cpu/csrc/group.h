// Collectives between the ranks of one host, through memory that they all map.
#pragma once

#include <atomic>
#include <chrono>
#include <stdexcept>

#include "ops.h"

namespace shardline {

// Python sees it as ConnectionError.
struct GroupBroken : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A message travels in pieces. In each round every rank posts a piece in its own mailbox, waits for
// the others' and reads them all. Rounds alternate between two buffers: a rank can be only one
// round ahead of another, so it never overwrites a piece that is still being read.
class Group {
 public:
  static Index bytes_needed(Index size);

  Group(int fd, Index rank, Index size, double timeout);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  void all_reduce(float* x, Index count);
  void all_gather(const Rows& x, const Rows& out);

  // Nanoseconds spent waiting for peers so far.
  Index waited() const { return waited_.count(); }

  // From any thread. Whether it has been waiting for one peer for longer than a step's jitter.
  bool blocked() const { return blocked_; }

  // From any thread. Fails this rank's current wait, and all its later collectives.
  void abort();

 private:
  struct Mailbox;

  void exchange(const float* piece, Index count);
  void wait_for(Index peer);
  void check_intact() const;
  float* piece_of(Index rank) const;

  const Index rank_, size_;
  const double timeout_;
  Mailbox* mailboxes_;
  std::uint64_t round_ = 0;
  std::atomic<bool> aborted_{false}, blocked_{false};
  std::chrono::nanoseconds waited_{0};
  Index lost_peer_ = -1;
};

}  // namespace shardline
