// Matmuls with integer weights: by integer dot products, or in floats on a dequantized panel.
// Both first make their own copy of the activations, in the order of the weight's columns.
#pragma once

#include <utility>
#include <vector>

#include "integer_tile.h"
#include "linear.h"

namespace shardline {
namespace {

struct IntegerOperands {
  Rows x;
  Tokens tokens;
  IntegerPanels weight;
  Rows addend, out;

  // Some columns of a token's activations: where they are, or else gathered into `room`.
  INLINE const float* columns_of(Index token, Index first, Index count, float* room) const {
    const float* row = x[tokens.source(token)];
    const std::int32_t* sources = weight.sources();
    if (!sources && first + count <= x.width) return row + first;
    for (Index i = 0; i < count; ++i) {
      const Index input = sources ? sources[first + i] : first + i;
      room[i] = 0 <= input && input < x.width ? row[input] : 0;
    }
    return room;
  }
};

template <class Codes, int Span>
struct IntegerMatmul : IntegerOperands {
  using Copied = QuantizedSpan<Span>;
  using Shared = Unpacked<kDigits<Codes>>;

  static constexpr Index kItemBytes = 16 << 10;  // of weights, for one token

  Copied* copy = nullptr;  // [tiles, spans, the tile's tokens]
  Index spans = weight.matrix.columns / Span;
  Index tiles = ceil_div(tokens.count, kTileRows);
  Index batches = ceil_div(
      tokens.count,
      std::max(kBatchBytes / Index{sizeof(Copied)} / std::max<Index>(spans, 1), kMinBatchTokens));
  Index panel_bytes = weight.chunks * weight.chunk_words * 4;
  Index item_panels = tokens.count == 1 ? ceil_div(kItemBytes, std::max<Index>(panel_bytes, 1)) : 1;

  Index copy_size() const { return tokens.count * spans; }
  Index items() const { return batches * ceil_div(weight.count, item_panels); }

  void prepare(Index tile) const {
    const Index first = cut(tokens.count, tiles, tile);
    const Index height = cut(tokens.count, tiles, tile + 1) - first;
    for (Index r = 0; r < height; ++r) {
      for (Index span = 0; span < spans; ++span) {
        float room[Span];
        copy[first * spans + span * height + r].quantize(
            columns_of(first + r, span * Span, Span, room), kDigitZero<Codes>);
      }
    }
  }

  void run(Index item) const {
    static thread_local Scratch scale_room, code_room;
    float* scales = scale_room.reserve(spans * weight.matrix.planes * kPanelWidth);
    if (tokens.count > 1) {
      auto* codes = code_room.reserve<std::uint32_t>(weight.chunks * Shared::kChunkWords);
      return run_tiles(item % weight.count, item / weight.count, scales, codes);
    }
    const Index last = std::min((item + 1) * item_panels, weight.count);
    for (Index panel = item * item_panels; panel < last; ++panel) {
      multiply<1, Packed<Codes>>(0, panel, view_of(panel, scales));
    }
  }

  // Each tile fetches its share of the next panel, so that memory is busy throughout.
  void run_tiles(Index panel, Index batch, float* scales, std::uint32_t* codes) const {
    const Index first = cut(tiles, batches, batch), last = cut(tiles, batches, batch + 1);
    PanelView view = view_of(panel, scales);
    Shared::template unpack<Codes>(view.codes, weight.chunks, codes);
    view.codes = codes;
    view.ahead = reinterpret_cast<const char*>(weight.codes_of(panel + 1));
    const char* const end = view.ahead + panel_bytes;
    view.lines = ceil_div(weight.chunk_words * 4, kCacheLine * (last - first));
    for (Index tile = first; tile < last; ++tile) {
      const Index token = cut(tokens.count, tiles, tile);
      with_height(cut(tokens.count, tiles, tile + 1) - token, [&](auto height) {
        if constexpr (height() > 1) multiply<height(), Shared>(token, panel, view);
      });
      view.ahead += view.lines * weight.chunks * kCacheLine;
      if (view.ahead >= end) view.lines = 0;
    }
  }

  INLINE PanelView view_of(Index panel, float* scales) const {
    const char* next = weight.scales_of(panel + 1);
    for (Index i = 0; i < weight.scale_bytes; i += kCacheLine) prefetch(next + i);
    weight.widen_scales<Span>(panel, scales);
    return {weight.codes_of(panel), scales, weight.chunks, weight.matrix.planes, Codes::kZero};
  }

  template <int Height, class Source>
  INLINE void multiply(Index token, Index panel, const PanelView& view) const {
    float sums[Height][kPanelWidth];
    IntegerTile<Height, Span, Source>::multiply(copy + token * spans, view, sums[0]);
    const Index first = panel * kPanelWidth, columns = std::min(kPanelWidth, out.width - first);
    for (int r = 0; r < Height; ++r) {
      write_sums(sums[r], addend, out, tokens.target(token + r), first, columns);
    }
  }
};

template <class Codes>
struct DequantizingMatmul : IntegerOperands {
  using Copied = float;

  float* copy = nullptr;  // [tokens, columns]
  Index columns = weight.matrix.columns, tiles = tokens.count;

  Index copy_size() const { return tokens.count * columns; }
  Index items() const { return weight.count; }

  void prepare(Index token) const {
    float* const row = copy + token * columns;
    const float* from = columns_of(token, 0, columns, row);
    const bool rounds = weight.matrix.arithmetic == Dtype::kBfloat16;
    for (Index i = 0; i < columns; i += kLanes) {
      store(row + i, rounds ? round_to_bfloat16(load(from + i)) : load(from + i));
    }
  }

  void run(Index panel) const {
    static thread_local Scratch scratch;
    const Index first = panel * kPanelWidth, count = tokens.count;
    const Matrix widened{weight.dequantize<Codes>(panel), Dtype::kFloat32, kPanelWidth, columns};
    const Rows sums{scratch.reserve(count * kPanelWidth), count, kPanelWidth, kPanelWidth};
    const Matmul<Float32> matmul{{copy, count, columns, columns}, {count}, {widened, 0}, {}, sums};
    matmul.run_panel(0, 0, matmul.tiles);
    for (Index token = 0; token < count; ++token) {
      write_sums(sums[token], addend, out, tokens.target(token), first,
                 std::min(kPanelWidth, out.width - first));
    }
  }
};

template <class Each>
void run_as(const std::vector<IntegerOperands>& operands) {
  static thread_local Scratch scratch;
  std::vector<Each> matmuls;
  Index size = 0;
  for (const IntegerOperands& each : operands) size += matmuls.emplace_back(Each{each}).copy_size();
  auto* copy = scratch.reserve<typename Each::Copied>(size);
  for (Each& matmul : matmuls) matmul.copy = std::exchange(copy, copy + matmul.copy_size());
  const Index columns = operands[0].weight.matrix.columns;
  run_together(
      matmuls, columns * kTileRows, [](const Each& matmul) { return matmul.tiles; },
      [](const Each& matmul, Index tile) { matmul.prepare(tile); });
  run_together(
      matmuls, columns * kPanelWidth, [](const Each& matmul) { return matmul.items(); },
      [](const Each& matmul, Index item) { matmul.run(item); });
}

inline void run_integers(const std::vector<IntegerOperands>& operands) {
  if (operands.empty()) return;
  const IntegerMatrix& matrix = operands[0].weight.matrix;
  with_codes(matrix, [&](auto codes) {
    using Codes = decltype(codes);
    if (matrix.arithmetic != Dtype::kInt8) return run_as<DequantizingMatmul<Codes>>(operands);
    if constexpr (Codes::kBits != 6) {  // whose sums over 32 columns would not fit 16 bits
      if (matrix.block % 32 == 0) return run_as<IntegerMatmul<Codes, 32>>(operands);
    }
    run_as<IntegerMatmul<Codes, 16>>(operands);
  });
}

inline void integer_linear(Rows x, IntegerMatrix weight, Array<float> bias, Rows out) {
  if (x.count == 0) return;
  run_integers({{x, {x.count}, {weight, 0}, {bias.data, out.count, out.width, 0}, out}});
}

inline void integer_grouped_linear(Rows x, IntegerMatrix weights, Groups groups, Rows out,
                                   bool accumulate) {
  check_groups(groups);
  if (out.count == 0) return;
  std::vector<IntegerOperands> operands;
  for_groups(groups, out.count / x.count, [&](Index i, Tokens tokens) {
    operands.push_back({x, tokens, {weights, i}, accumulate ? out : Rows{}, out});
  });
  run_integers(operands);
}

constexpr Matmuls<IntegerMatrix> kIntegerMatmuls{integer_linear, integer_grouped_linear};

}  // namespace
}  // namespace shardline
