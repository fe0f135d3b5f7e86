// Activations rounded to bfloat16, in a copy that lasts until the thread's next matmul.
#pragma once

#include "pool.h"
#include "scratch.h"

namespace shardline {
namespace {

// To the nearest even.
INLINE Floats round_to_bfloat16(Floats v) {
  const Words bits = (Words)v;
  return (Floats)((v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000);
}

// As float32s, or else with two to a word, which halves the width.
template <bool Paired>
Rows in_bfloat16(Rows x) {
  static thread_local Scratch scratch;
  const Index stride = ceil_div(x.width, kLanes) * kLanes >> Paired;
  const Rows copy{scratch.reserve(x.count * stride), x.count, x.width >> Paired, stride};
  parallel_rows(x.count, x.width, [&](Index token) {
    for_lanes(x.width, [&](Lanes lanes) {
      const Floats rounded = round_to_bfloat16(lanes.read(x[token]));
      if (!Paired) return store(copy[token] + lanes.first, rounded);
      const Halves halves = __builtin_convertvector((Words)rounded >> 16, Halves);
      std::memcpy(copy[token] + lanes.first / 2, &halves, sizeof halves);
    });
  });
  return copy;
}

}  // namespace
}  // namespace shardline
