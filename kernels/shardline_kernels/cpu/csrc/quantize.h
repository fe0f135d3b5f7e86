// Floats to integers, a block at a time: activations for each matmul, and weights as they load.
#pragma once

#include <algorithm>
#include <cmath>

#include "integer_panels.h"

namespace shardline {
namespace {

// NaN if any is NaN, since its bits are the largest.
template <int Span>
INLINE float largest_magnitude(const float* x) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Mask peaks{};
  UNROLLED for (int i = 0; i < Span; i += kLanes) peaks = larger(peaks, (Mask)magnitude(load(x + i)));
  const std::int32_t bits = fold(peaks, std::int32_t{0}, larger);
  return load<float>(&bits);
}

// One token's activations in `Span` columns.
template <int Span>
struct QuantizedSpan {
  std::int8_t values[Span];
  float scale;
  std::uint32_t start;  // see `starting_sum`
  float sum;            // of what the values stand for

  INLINE void quantize(const float* x, int zero) {
    const float peak = std::max(largest_magnitude<Span>(x), 1e-30f), inverse = 127 / peak;
    Mask sums{};
    UNROLLED for (int i = 0; i < Span; i += kLanes) {
      // The sum's last bits are the rounded integer.
      const Mask levels = (Mask)((Words)(load(x + i) * inverse + 0x1.8p23f) << 24) >> 24;
      const Bytes bytes = narrow_to_bytes(levels);
      std::memcpy(values + i, &bytes, sizeof bytes);
      sums += levels;
    }
    const auto plus = [](auto a, auto b) { return a + b; };
    constexpr std::int32_t kIsLow[] = {-1, -1, 0, 0, -1, -1, 0, 0, -1, -1, 0, 0, -1, -1, 0, 0};
    const int all = fold(sums, 0, plus), low = fold(sums & load<Mask>(kIsLow), 0, plus);
    scale = peak / 127;
    start = starting_sum(zero, low, all - low);
    sum = scale * all;
  }
};

// See `quantize` in integers.py. Each lane tries a scale of its own.
inline float best_4_bit_scale(const float* x, float peak) {
  constexpr int kTrials = 16, kVectors = kTrials / kLanes;
  float mean_square = 0, best = 0, scale = peak / -8;
  for (int i = 0; i < kChunk; ++i) mean_square += x[i] * x[i] / kChunk;
  Floats inverses[kVectors], along[kVectors] = {}, squares[kVectors] = {};
  for (int t = 0; t < kTrials; ++t) inverses[t / kLanes][t % kLanes] = -(7 + t / 8.f) / peak;
  for (int i = 0; i < kChunk; ++i) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats rounded = max(broadcast(-8), round_to_integer(x[i] * inverses[v]));
      const Floats levels = rounded > 7.f ? broadcast(7) : rounded;
      const Floats weighted = levels * (x[i] * x[i] + mean_square);
      along[v] += weighted * x[i];
      squares[v] += weighted * levels;
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    const Floats fitted = along[v] / squares[v], gains = fitted * along[v];
    for (int i = 0; i < kLanes; ++i) {
      if (gains[i] > best) best = gains[i], scale = fitted[i];
    }
  }
  return scale;
}

inline void quantize(Rows rows, Index bits, Array<std::uint8_t> codes, Array<std::uint16_t> scales) {
  const float zero = 1 << (bits - 1);
  parallel_rows(rows.count, rows.width, [&](Index row) {
    for (Index first = 0; first < rows.width; first += kChunk) {
      const float *x = rows[row] + first, size = largest_magnitude<kChunk>(x);
      const float peak = *std::find_if(x, x + kChunk - 1, [&](float v) { return std::abs(v) == size; });
      const Halves scale =
          narrow_to_float16(broadcast(bits == 4 ? best_4_bit_scale(x, peak) : peak / -zero));
      const Index place = row * rows.width + first;
      scales[place / kChunk] = scale[0];
      const Floats divisor = widen_float16(scale);
      for (Index i = 0; i < kChunk; i += kLanes) {
        const Floats exact = divisor == 0.f ? Floats{} : load(x + i) / divisor;
        const Floats low = max(broadcast(-zero), exact);
        const Floats level = round_to_integer(low > zero - 1 ? broadcast(zero - 1) : low);
        const Bytes bytes = narrow_to_bytes(__builtin_convertvector(level + zero, Mask));
        std::memcpy(&codes[place + i], &bytes, sizeof bytes);
      }
    }
  });
}

}  // namespace
}  // namespace shardline
