// The register tile behind every matmul, those of attention included.
#pragma once

#include <type_traits>

#include "dot_products.h"

namespace shardline {
namespace {

// Each sum has a lane to itself and takes its terms one at a time, in order. So its bits depend
// neither on the shape of the tile nor on its place there.
template <int Height, int Vectors>
struct Tile {
  Floats sums[Height][Vectors] = {};

  template <bool Paired = false>
  INLINE void add(int row, float scalar, const Floats (&vectors)[Vectors]) {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
#if defined(__AVX512BF16__)
      if constexpr (Paired) {
        sums[row][v] = multiply_add_pairs(broadcast(scalar), vectors[v], sums[row][v]);
        continue;
      }
#endif
      sums[row][v] = multiply_add(broadcast(scalar), vectors[v], sums[row][v]);
    }
  }

  INLINE void write(float* out, Index stride) const {
    UNROLLED for (int row = 0; row < Height; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v)
          store(out + row * stride + v * kLanes, sums[row][v]);
    }
  }
};

// Turns a height of 1 to kTileRows into a compile-time constant.
template <int Height = kTileRows, class Visit>
INLINE void with_height(Index height, Visit visit) {
  if (height == Height) return visit(std::integral_constant<int, Height>{});
  if constexpr (Height > 1) with_height<Height - 1>(height, visit);
}

// Where part `i` starts when `total` is cut evenly. A short last tile would leave units idle.
constexpr Index cut(Index total, Index parts, Index i) { return total * i / parts; }

}  // namespace
}  // namespace shardline
