#include "group.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <system_error>

#include "pool.h"
#include "waiting.h"

namespace shardline {
namespace {

using namespace std::chrono_literals;

constexpr Index kPieceFloats = 32 << 10;
constexpr auto kSpinning = 1us;
constexpr timespec kSlice{0, 20'000'000};
constexpr double kBlockedSeconds = 0.25;

}  // namespace

struct Group::Mailbox {
  alignas(64) std::atomic<std::uint64_t> round;  // the last that its rank has posted
  Bell bell;                                     // wakes its rank
  alignas(64) float pieces[2][kPieceFloats];
};

Index Group::bytes_needed(Index size) { return size * sizeof(Mailbox); }

Group::Group(int fd, Index rank, Index size, double timeout)
    : rank_(rank), size_(size), timeout_(timeout) {
  if (rank < 0 || rank >= size) throw std::invalid_argument("the rank must be from 0 to size - 1");
  struct stat file;
  if (fstat(fd, &file) != 0) throw std::system_error(errno, std::generic_category());
  if (file.st_size < bytes_needed(size)) {
    throw std::invalid_argument("the shared memory is smaller than bytes_needed(size)");
  }
  void* memory = mmap(nullptr, bytes_needed(size), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  mailboxes_ = static_cast<Mailbox*>(memory);
}

Group::~Group() { munmap(mailboxes_, bytes_needed(size_)); }

void Group::all_reduce(float* x, Index count) {
  for (Index first = 0; first < count; first += kPieceFloats) {
    const Index length = std::min(kPieceFloats, count - first);
    float* const sums = x + first;
    exchange(sums, length);
    for (Index rank = 1; rank < size_; ++rank) {
      const float *so_far = rank == 1 ? piece_of(0) : sums, *piece = piece_of(rank);
      for (Index i = 0; i < length; ++i) sums[i] = so_far[i] + piece[i];
    }
  }
}

void Group::all_gather(const Rows& x, const Rows& out) {
  const Index count = x.count * x.width;
  for (Index first = 0; first < count; first += kPieceFloats) {
    const Index last = std::min(first + kPieceFloats, count);
    exchange(x.data + first, last - first);
    // A piece may begin and end in the middle of a row.
    for (Index i = first, length; i < last; i += length) {
      const Index row = i / x.width, column = i % x.width;
      length = std::min(x.width - column, last - i);
      for (Index rank = 0; rank < size_; ++rank) {
        std::copy_n(piece_of(rank) + (i - first), length, out[row] + rank * x.width + column);
      }
    }
  }
}

void Group::abort() {
  aborted_ = true;
  mailboxes_[rank_].bell.ring();
}

void Group::exchange(const float* piece, Index count) {
  check_intact();
  ++round_;
  std::copy_n(piece, count, piece_of(rank_));
  mailboxes_[rank_].round = round_;
  for (Index peer = 0; peer < size_; ++peer) mailboxes_[peer].bell.ring();
  const auto posted = std::chrono::steady_clock::now();
  for (Index peer = 0; peer < size_; ++peer) wait_for(peer);
  waited_ += std::chrono::steady_clock::now() - posted;
  tick();
}

// Counts slices slept rather than reading a clock, which also runs while this process is stopped.
void Group::wait_for(Index peer) {
  const auto over = [&] { return mailboxes_[peer].round >= round_ || aborted_; };
  poll_until(over, kSpinning);
  for (double slept = 0; !over(); tick()) {
    if (slept >= timeout_) {
      lost_peer_ = peer;
      break;
    }
    if (mailboxes_[rank_].bell.sleep_unless(over, &kSlice)) slept += kSlice.tv_nsec * 1e-9;
    blocked_ = slept >= kBlockedSeconds;
  }
  blocked_.store(false, std::memory_order_relaxed);
  check_intact();
}

// After a failure the ranks no longer agree on the round, so the group stays broken.
void Group::check_intact() const {
  if (aborted_) throw GroupBroken("the group was aborted");
  if (lost_peer_ < 0) return;
  char message[96];
  std::snprintf(message, sizeof message, "timed out after %g s waiting for rank %d", timeout_,
                static_cast<int>(lost_peer_));
  throw GroupBroken(message);
}

float* Group::piece_of(Index rank) const { return mailboxes_[rank].pieces[round_ % 2]; }

}  // namespace shardline
