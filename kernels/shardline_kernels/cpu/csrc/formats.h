// The types that a weight may have. A format says which slot of a panel's row holds a column, and
// widens a row into vectors.
#pragma once

#include <type_traits>

#include "dot_products.h"

namespace shardline {
namespace {

struct InOrder {
  static constexpr Index slot(Index column) { return column; }
};

// Two vectors are interleaved, so that shifts and masks part them, with no shuffle.
struct Interleaved {
  static constexpr Index slot(Index column) {
    const Index vector = column / kLanes, lane = column % kLanes;
    return vector / 2 * 2 * kLanes + 2 * lane + vector % 2;
  }
};

struct Float32 : InOrder {
  using Bits = std::uint32_t;

  static INLINE void widen(const Bits* row, Floats* vectors) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v) vectors[v] = load(row + v * kLanes);
  }
};

// Two inputs' bfloat16s in the place of one float32, as dot-product instructions take them.
struct Bfloat16Pairs : Float32 {};

struct Float16 : InOrder {
  using Bits = std::uint16_t;

  static INLINE void widen(const Bits* row, Floats* vectors) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v) {
      vectors[v] = widen_float16(load<Halves>(row + v * kLanes));
    }
  }
};

struct Bfloat16 : Interleaved {
  using Bits = std::uint16_t;

  static INLINE void widen(const Bits* row, Floats* vectors) {
    UNROLLED for (int v = 0; v < kTileVectors; v += 2) {
      const Words pairs = load<Words>(row + v * kLanes);
      vectors[v] = (Floats)(pairs << 16);
      vectors[v + 1] = (Floats)(pairs & 0xffff0000);
    }
  }

  // For values that bfloat16 holds exactly.
  static INLINE void narrow(const Floats* vectors, Bits* row) {
    UNROLLED for (int v = 0; v < kTileVectors; v += 2) {
      const Words pairs = (Words)vectors[v] >> 16 | (Words)vectors[v + 1];
      std::memcpy(row + v * kLanes, &pairs, sizeof pairs);
    }
  }
};

// E4M3, by way of float16: a zero before its exponent makes it the float16 of 1/256 of its value,
// subnormals included. Shifted straight into a float32 they would stay subnormal, and be slow.
struct Float8 : Interleaved {
  using Bits = std::uint8_t;

  static constexpr float kShortfall = 256;  // which the scales make up
  static constexpr Bits kNan = 0x7f;        // with either sign; it widens to a number

  static INLINE void widen(const Bits* row, Floats* vectors) {
    UNROLLED for (int v = 0; v < kTileVectors; v += 2) {
      const Halves pairs = load<Halves>(row + v * kLanes);
      vectors[v] = widen_high_bytes(pairs << 8);
      vectors[v + 1] = widen_high_bytes(pairs);
    }
  }

  static INLINE Floats widen_high_bytes(Halves pairs) {
    return widen_float16((Halves)((Shorts)pairs >> 1) & 0xbf80);
  }
};

template <class Format>
constexpr bool kScaled = std::is_same_v<Format, Float8>;

template <class Format>
constexpr bool kPaired = std::is_same_v<Format, Bfloat16Pairs>;

template <class Visit>
void with_format(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kFloat32:
    case Dtype::kBfloat16Pairs:  // They are moved about alike, and have matmuls of their own.
      return visit(Float32{});
    case Dtype::kBfloat16:
      return visit(Bfloat16{});
    case Dtype::kFloat16:
      return visit(Float16{});
    case Dtype::kFloat8:
      return visit(Float8{});
    case Dtype::kInt8:
      return;
  }
}

}  // namespace
}  // namespace shardline
