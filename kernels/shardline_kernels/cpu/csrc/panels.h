// The layout of a weight: [panels, inputs, kPanelWidth], the last panel padded with zeros. A panel
// holds the outputs of one register tile, in the order that the tile reads them. The scales of FP8
// are [panels, blocks, kPanelWidth].
#pragma once

#include <algorithm>
#include <cmath>

#include "formats.h"
#include "pool.h"

namespace shardline {
namespace {

constexpr Index kPanelWidth = kTileWidth;

// One of a matrix's weights.
template <class Format>
struct Panels {
  using Bits = typename Format::Bits;

  Index count, inputs, block, blocks;
  Bits* data;
  float* scales;

  Panels(const Matrix& matrix, Index index)
      : count(ceil_div(matrix.outputs, kPanelWidth)),
        inputs(matrix.inputs),
        block(matrix.block),
        blocks(kScaled<Format> ? ceil_div(inputs, block) : 0),
        data(static_cast<Bits*>(matrix.data) + index * count * inputs * kPanelWidth),
        scales(matrix.scales + index * count * blocks * kPanelWidth) {}

  Bits* rows_of(Index panel) const { return data + panel * inputs * kPanelWidth; }
  float* scales_of(Index panel, Index i) const {
    return scales + (panel * blocks + i) * kPanelWidth;
  }
  Index end_of(Index i) const { return std::min((i + 1) * block, inputs); }
};

// The columns of one panel that a fill writes. Column 0 would be row `origin` of the source.
struct Columns {
  Index panel, first, last, origin;
};

template <class Format>
void fill_rows(const Panels<Format> weight, const Columns columns, const Strided source) {
  using Bits = typename Format::Bits;
  constexpr Index kStretch = 32;  // inputs at a time, so that both sides stay in the first cache
  for (Index first = 0; first < weight.inputs; first += kStretch) {
    const Index last = std::min(first + kStretch, weight.inputs);
    for (Index column = columns.first; column < columns.last; ++column) {
      const Bits* from = source.row<Bits>(columns.origin + column);
      Bits* to = weight.rows_of(columns.panel) + Format::slot(column);
      for (Index i = first; i < last; ++i) to[i * kPanelWidth] = from[i * source.input_stride];
    }
  }
}

// A block that holds a NaN gets NaN for a scale, so that the matmul need not look for one.
inline void fill_scales(const Panels<Float8>& weight, const Columns& columns, const Strided& source) {
  typedef Float8::Bits Row __attribute__((vector_size(kPanelWidth)));
  const Float8::Bits* rows = weight.rows_of(columns.panel);
  for (Index block = 0; block < weight.blocks; ++block) {
    Row nans{};
    for (Index i = block * weight.block; i < weight.end_of(block); ++i) {
      nans |= (Row)((load<Row>(rows + i * kPanelWidth) & Float8::kNan) == Float8::kNan);
    }
    for (Index column = columns.first; column < columns.last; ++column) {
      const float scale = source.row<float>(columns.origin + column)[block * source.input_stride];
      weight.scales_of(columns.panel, block)[column] =
          nans[Float8::slot(column)] ? NAN : scale * Float8::kShortfall;
    }
  }
}

inline void fill(Matrix matrix, Index index, Index first_output, Index outputs, Strided rows,
          Strided scales) {
  const Index first_panel = first_output / kPanelWidth;
  const Index panels = ceil_div(first_output + outputs, kPanelWidth) - first_panel;
  with_format(matrix.dtype, [&](auto format) {
    const Panels<decltype(format)> weight(matrix, index);
    parallel_for(panels, [&](Index item) {
      const Index panel = first_panel + item, origin = panel * kPanelWidth - first_output;
      const Columns columns{panel, std::max<Index>(-origin, 0),
                            std::min(outputs - origin, kPanelWidth), origin};
      fill_rows(weight, columns, rows);
      if constexpr (kScaled<decltype(format)>) fill_scales(weight, columns, scales);
    });
  });
}

template <class Format>
void read_output(const Panels<Format>& weight, Index output, float scale, float* out) {
  const auto* rows = weight.rows_of(output / kPanelWidth);
  const Index column = output % kPanelWidth;
  for (Index i = 0; i < weight.inputs; ++i) {
    Floats vectors[kTileVectors];
    Format::widen(rows + i * kPanelWidth, vectors);
    out[i] = scale * vectors[column / kLanes][column % kLanes];
  }
}

template <class Format>
void read_pairs(const Panels<Format>& weight, Index output, float scale, float* out) {
  const auto* pairs = weight.rows_of(output / kPanelWidth) + output % kPanelWidth;
  for (Index i = 0; i < 2 * weight.inputs; ++i) {
    const std::uint32_t bits = std::uint32_t{pairs[i / 2 * kPanelWidth]} >> i % 2 * 16 << 16;
    out[i] = scale * load<float>(&bits);
  }
}

inline void embed(Array<std::int32_t> ids, Matrix table, Index first_id, Rows out, float scale) {
  with_format(table.dtype, [&](auto format) {
    const Panels<decltype(format)> weight(table, 0);
    parallel_for(out.count, [&](Index token) {
      const Index output = ids[token] - first_id;
      if (0 <= output && output < table.outputs) {
        const auto read = table.dtype == Dtype::kBfloat16Pairs ? read_pairs<decltype(format)>
                                                               : read_output<decltype(format)>;
        read(weight, output, scale, out[token]);
      } else {
        std::fill_n(out[token], out.width, 0.f);
      }
    });
  });
}

}  // namespace
}  // namespace shardline
