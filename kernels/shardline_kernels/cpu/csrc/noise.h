// The reference's Gumbel noise: SplitMix64 (Steele, Lea and Flood, 2014) over seed, position and
// id.
#pragma once

#include <cmath>

#include "simd.h"

namespace shardline {
namespace {

class Noise {
 public:
  Noise(std::uint64_t seed, std::uint64_t position, std::uint64_t first_id)
      : stream_(mix(mix(seed) + position * kGolden) + first_id * kGolden) {}

  double at(Index token) const {
    const double uniform = ((mix(stream_ + token * kGolden) >> 12) + 0.5) * 0x1p-52;
    return -std::log(-std::log1p(-uniform));
  }

  // More than `at` for each of a vector of tokens, with no logarithm: the noise is at most -log(u),
  // since -log1p(-u) >= u, and a float's bits, read as a fixed-point number, are at most its log2.
  INLINE Floats bounds_from(Index first_token) const {
    constexpr float kLn2 = 0.693147181f, kSlack = 0.01f;
    constexpr std::uint64_t kEvens[] = {0, 2, 4, 6, 8, 10, 12, 14};
    const Longs even = stream_ + first_token * kGolden + load<Longs>(kEvens) * kGolden;
    const Mask leading_24_bits = (Mask)(mix(even) >> 40 | mix(even + kGolden) >> 40 << 32);
    const Mask log2_bits = (Mask) __builtin_convertvector(leading_24_bits, Floats);
    return multiply_add(__builtin_convertvector(log2_bits, Floats), broadcast(-kLn2 * 0x1p-23f),
                        broadcast((127 + 24) * kLn2 + kSlack));
  }

 private:
  static constexpr std::uint64_t kGolden = 0x9E3779B97F4A7C15;

  template <class Bits>
  static INLINE Bits mix(Bits x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  const std::uint64_t stream_;
};

}  // namespace
}  // namespace shardline
