// The packed layout of a weight: [panels, inputs, kPanelWidth], the last panel padded with zeros.
// A panel holds the outputs of one register tile, in the order that the tile reads them.
#pragma once

#include <algorithm>

#include "pool.h"
#include "simd.h"

namespace shardline {
namespace {

constexpr Index kPanelWidth = kTileWidth;

// A format says which slot of a panel's row holds a column, and widens a row into vectors.
struct Float32 {
  using Bits = std::uint32_t;

  static constexpr Index slot(Index column) { return column; }

  static INLINE void widen(const Bits* row, Floats* vectors) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v) vectors[v] = load(row + v * kLanes);
  }
};

struct Float16 {
  using Bits = std::uint16_t;

  static constexpr Index slot(Index column) { return column; }

  static INLINE void widen(const Bits* row, Floats* vectors) {
    UNROLLED for (int v = 0; v < kTileVectors; ++v) {
      vectors[v] = widen_float16(load<Halves>(row + v * kLanes));
    }
  }
};

// Two vectors are interleaved, so that a shift widens one and a mask the other, with no shuffle.
struct Bfloat16 {
  using Bits = std::uint16_t;

  static constexpr Index slot(Index column) {
    const Index vector = column / kLanes, lane = column % kLanes;
    return vector / 2 * 2 * kLanes + 2 * lane + vector % 2;
  }

  static INLINE void widen(const Bits* row, Floats* vectors) {
    UNROLLED for (int v = 0; v < kTileVectors; v += 2) {
      const Words pairs = load<Words>(row + v * kLanes);
      vectors[v] = (Floats)(pairs << 16);
      vectors[v + 1] = (Floats)(pairs & 0xffff0000);
    }
  }
};

template <class Visit>
void with_format(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kFloat32:
      return visit(Float32{});
    case Dtype::kBfloat16:
      return visit(Bfloat16{});
    case Dtype::kFloat16:
      return visit(Float16{});
  }
}

template <class Format>
typename Format::Bits* panel_of(const Matrix& matrix, Index panel) {
  return static_cast<typename Format::Bits*>(matrix.data) + panel * matrix.inputs * kPanelWidth;
}

template <class Format>
void pack_panel(const Strided& weight, const Matrix& packed, Index panel) {
  using Bits = typename Format::Bits;
  constexpr Index kBlock = 32;  // inputs at a time, so that both sides stay in the first cache
  const Index columns = std::min(kPanelWidth, packed.outputs - panel * kPanelWidth);
  Bits* const rows = panel_of<Format>(packed, panel);
  if (columns < kPanelWidth) std::fill_n(rows, packed.inputs * kPanelWidth, 0);
  for (Index first = 0; first < packed.inputs; first += kBlock) {
    const Index last = std::min(first + kBlock, packed.inputs);
    for (Index column = 0; column < columns; ++column) {
      const Index output = panel * kPanelWidth + column;
      const Bits* from = static_cast<const Bits*>(weight.data) + output * weight.output_stride;
      Bits* to = rows + Format::slot(column);
      for (Index i = first; i < last; ++i) to[i * kPanelWidth] = from[i * weight.input_stride];
    }
  }
}

void pack(Strided weight, Matrix packed) {
  with_format(packed.dtype, [&](auto format) {
    parallel_for(ceil_div(packed.outputs, kPanelWidth),
                 [&](Index panel) { pack_panel<decltype(format)>(weight, packed, panel); });
  });
}

template <class Format>
void unpack_output(const Matrix& matrix, Index output, float* out) {
  const auto* rows = panel_of<Format>(matrix, output / kPanelWidth);
  const Index column = output % kPanelWidth;
  for (Index i = 0; i < matrix.inputs; ++i) {
    Floats vectors[kTileVectors];
    Format::widen(rows + i * kPanelWidth, vectors);
    out[i] = vectors[column / kLanes][column % kLanes];
  }
}

void embed(Array<std::int32_t> ids, Matrix table, Index first_id, Rows out) {
  with_format(table.dtype, [&](auto format) {
    parallel_for(out.count, [&](Index token) {
      const Index output = ids[token] - first_id;
      if (0 <= output && output < table.outputs) {
        unpack_output<decltype(format)>(table, output, out[token]);
      } else {
        std::fill_n(out[token], out.width, 0.f);
      }
    });
  });
}

}  // namespace
}  // namespace shardline
