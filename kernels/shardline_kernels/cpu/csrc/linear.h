// out = x @ weight.T + bias. Each output adds its products in the order of the inputs, then its
// bias. With FP8 it does so for each block of inputs, and adds the scaled sums in order.
#pragma once

#include <algorithm>
#include <vector>

#include "bfloat16.h"
#include "indices.h"
#include "panels.h"
#include "pool.h"
#include "scratch.h"
#include "tile.h"

namespace shardline {
namespace {

// Tokens go through the whole weight a batch at a time, staying in the second cache meanwhile.
constexpr Index kBatchBytes = 192 << 10;
// Fewer tokens than this would not hide the time taken to read the weight again.
constexpr Index kMinBatchTokens = 8 * kTileRows;
// A lone token has too few sums in a narrow panel to hide their latency, so it takes several.
constexpr int kAbreast = kTileVectors < 4 ? 3 : 1;

// With 16 registers, a full tile and what widening needs do not all fit. It only saves a short one.
constexpr Index kBestRows = kTileVectors < 4 ? 5 : kTileRows;

// The weights that a tile asks memory for while it computes: `step` bytes further at each input.
struct Lookahead {
  const char* start;
  Index step;
};

// The rows that a matmul serves: the first `count`, or a group's slots, `k` to each row of x.
struct Tokens {
  Index count;
  const std::int32_t* slots = nullptr;
  std::int32_t k = 1;

  Index source(Index token) const { return slots ? slots[token] / k : token; }
  Index target(Index token) const { return slots ? slots[token] : token; }
};

INLINE void write_sums(const float* sums, const Rows& addend, const Rows& out, Index row,
                       Index first, Index columns) {
  const float* added = addend ? addend[row] + first : nullptr;
  float* to = out[row] + first;
  for_lanes(columns, [&](Lanes lanes) {
    const Floats sum = load(sums + lanes.first);
    lanes.write(to, added ? sum + lanes.read(added) : sum);
  });
}

// Calls `visit` with each weight that has tokens, and those tokens.
template <class Visit>
void for_groups(const Groups& groups, std::int32_t k, Visit visit) {
  for (Index i = 0; i < groups.count; ++i) {
    const Index count = groups.bounds[i + 1] - groups.bounds[i];
    if (count > 0) visit(i, Tokens{count, groups.order + groups.bounds[i], k});
  }
}

// Runs the items of several matmuls in one pass. `count` says how many one has.
template <class Each, class Count, class Run>
void run_together(const std::vector<Each>& matmuls, Index item_work, Count count, Run run) {
  std::vector<Index> starts{0};  // each matmul's first item, then the number of items
  for (const Each& matmul : matmuls) starts.push_back(starts.back() + count(matmul));
  parallel_rows(starts.back(), item_work, [&](Index item) {
    const Index i = std::upper_bound(starts.begin(), starts.end(), item) - starts.begin() - 1;
    run(matmuls[i], item - starts[i]);
  });
}

// One weight's matmul, cut into items for the pool.
template <class Format>
struct Matmul {
  static constexpr Index kRowBytes = kPanelWidth * sizeof(typename Format::Bits);

  Rows x;
  Tokens tokens;
  Panels<Format> weight;
  Rows addend;  // a bias, with no stride, or `out` itself
  Rows out;
  Index tiles = std::max(ceil_div(tokens.count, kTileRows), tokens.count / kBestRows);
  Index batches = ceil_div(
      tokens.count,
      std::max(kBatchBytes / Index{sizeof(float)} / std::max<Index>(x.width, 1), kMinBatchTokens));

  Index items() const {
    return tokens.count == 1 ? ceil_div(weight.count, kAbreast) : batches * weight.count;
  }

  void run(Index item) const {
    if (tokens.count == 1) return run_one_token(item * kAbreast);
    const Index batch = item / weight.count;
    run_panel(item % weight.count, cut(tiles, batches, batch), cut(tiles, batches, batch + 1));
  }

  void run_one_token(Index panel) const {
    if (panel + kAbreast <= weight.count) {
      return multiply<1, kAbreast, Format>(0, panel, weight.rows_of(panel),
                                           {bytes_of(panel + kAbreast), kRowBytes});
    }
    for (; panel < weight.count; ++panel) run_panel(panel, 0, 1);
  }

  void run_panel(Index panel, Index first_tile, Index last_tile) const {
    if constexpr (kScaled<Format>) {
      if (last_tile - first_tile > 1) {
        return run_tiles<Bfloat16>(panel, as_bfloat16(panel), first_tile, last_tile);
      }
    }
    run_tiles<Format>(panel, weight.rows_of(panel), first_tile, last_tile);
  }

  // FP8 is slower to widen, so several tiles share the work. The copy is exact.
  const Bfloat16::Bits* as_bfloat16(Index panel) const {
    static thread_local Scratch scratch;
    const Index size = weight.inputs * kPanelWidth;
    const auto* rows = weight.rows_of(panel);
    auto* copy = scratch.reserve<Bfloat16::Bits>(size);
    for (Index i = 0; i < size; i += kPanelWidth) {
      Floats vectors[kTileVectors];
      Format::widen(rows + i, vectors);
      Bfloat16::narrow(vectors, copy + i);
    }
    return copy;
  }

  // Each tile fetches its share of the next panel, so that memory is busy throughout.
  template <class Source>
  void run_tiles(Index panel, const typename Source::Bits* rows, Index first_tile,
                 Index last_tile) const {
    const Index step = ceil_div(kRowBytes, last_tile - first_tile);
    for (Index tile = first_tile; tile < last_tile; ++tile) {
      const Index token = cut(tokens.count, tiles, tile);
      const Index fetched = std::min((tile - first_tile) * step, kRowBytes - step) * x.width;
      with_height(cut(tokens.count, tiles, tile + 1) - token, [&](auto height) {
        multiply<height(), 1, Source>(token, panel, rows, {bytes_of(panel + 1) + fetched, step});
      });
    }
  }

  template <int Height, int Abreast, class Source>
  NOINLINE void multiply(Index token, Index panel, const typename Source::Bits* rows,
                         Lookahead ahead) const {
    constexpr int kVectors = Abreast * kTileVectors;
    const float* scalars[Height];
    UNROLLED for (int r = 0; r < Height; ++r) scalars[r] = x[tokens.source(token + r)];
    float sums[Height][kVectors * kLanes];
    if constexpr (kScaled<Format>) {
      std::memset(sums, 0, sizeof sums);
      for (Index block = 0; block < weight.blocks; ++block) {
        const auto tile = sum<Height, Abreast, Source>(scalars, rows, block * weight.block,
                                                       weight.end_of(block), ahead);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const float* scales = weight.scales_of(panel + v / kTileVectors, block);
          const Floats scale = load(scales + v % kTileVectors * kLanes);
          UNROLLED for (int r = 0; r < Height; ++r) {
            float* total = sums[r] + v * kLanes;
            store(total, multiply_add(tile.sums[r][v], scale, load(total)));
          }
        }
      }
    } else {
      sum<Height, Abreast, Source>(scalars, rows, 0, x.width, ahead)
          .write(sums[0], kVectors * kLanes);
    }
    const Index first = panel * kPanelWidth;
    const Index columns = std::min(Abreast * kPanelWidth, out.width - first);
    for (int r = 0; r < Height; ++r) {
      write_sums(sums[r], addend, out, tokens.target(token + r), first, columns);
    }
  }

  template <int Height, int Abreast, class Source>
  INLINE auto sum(const float* const* scalars, const typename Source::Bits* rows, Index first,
                  Index last, Lookahead& ahead) const {
    const Index inputs = weight.inputs;
    Tile<Height, Abreast * kTileVectors> tile;
    // Inputs for each turn of the loop. In a narrow tile its own instructions crowd out the sums.
    constexpr Index kStride = Height > 1 && kRowBytes <= kCacheLine ? 4 : 1;
    const auto* row = rows + first * kPanelWidth;
    const auto take = [&](Index i) __attribute__((always_inline)) {
      Floats vectors[Abreast * kTileVectors];
      UNROLLED for (int p = 0; p < Abreast; ++p) {
        Source::widen(row + p * inputs * kPanelWidth, vectors + p * kTileVectors);
      }
      UNROLLED for (int r = 0; r < Height; ++r) {
        tile.template add<kPaired<Format>>(r, scalars[r][i], vectors);
      }
      row += kPanelWidth;
    };
    Index i = first;
    for (; i + kStride <= last; i += kStride, ahead.start += kStride * ahead.step) {
      UNROLLED for (int p = 0; p < Abreast; ++p) {
        UNROLLED for (Index line = 0; line < kStride * kRowBytes; line += kCacheLine) {
          prefetch(ahead.start + p * inputs * kRowBytes + line);
        }
      }
      UNROLLED for (Index n = 0; n < kStride; ++n) take(i + n);
    }
    for (; i < last; ++i) take(i);
    return tile;
  }

  const char* bytes_of(Index panel) const {
    return reinterpret_cast<const char*>(weight.rows_of(panel));
  }
};

template <class Format>
Rows rounded_for(const Matrix& weight, Rows x) {
  return weight.arithmetic == Dtype::kBfloat16 ? in_bfloat16<kPaired<Format>>(x) : x;
}

template <class Format>
void linear_as(Rows x, Matrix weight, Array<float> bias, Rows out) {
  const Rows addend{bias.data, out.count, out.width, 0};
  const Matmul<Format> matmul{rounded_for<Format>(weight, x), {x.count}, {weight, 0}, addend, out};
  parallel_for(matmul.items(), [&](Index item) { matmul.run(item); });
}

template <class Format>
void grouped_linear_as(Rows x, Matrix weights, Groups groups, Rows out, bool accumulate) {
  check_groups(groups);
  if (out.count == 0) return;
  x = rounded_for<Format>(weights, x);
  std::vector<Matmul<Format>> matmuls;
  Index tiles = 0;
  for_groups(groups, out.count / x.count, [&](Index i, Tokens tokens) {
    matmuls.push_back({x, tokens, {weights, i}, accumulate ? out : Rows{}, out});
    tiles += matmuls.back().tiles;
  });
  if (matmuls.empty()) return;
  // An adapter's panel can be too little work to hand to a thread on its own.
  run_together(
      matmuls, x.width * kPanelWidth * tiles / matmuls.size(),
      [](const auto& matmul) { return matmul.items(); },
      [](const auto& matmul, Index item) { matmul.run(item); });
}

inline void linear(Rows x, Matrix weight, Array<float> bias, Rows out) {
  with_format(weight.dtype, [&](auto format) { linear_as<decltype(format)>(x, weight, bias, out); });
}

inline void grouped_linear(Rows x, Matrix weights, Groups groups, Rows out, bool accumulate) {
  with_format(weights.dtype, [&](auto format) {
    grouped_linear_as<decltype(format)>(x, weights, groups, out, accumulate);
  });
}

}  // namespace
}  // namespace shardline
