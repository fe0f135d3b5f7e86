// out = x @ weight.T + bias. Each output adds its products in the order of the inputs, then its
// bias.
#pragma once

#include <algorithm>

#include "panels.h"
#include "pool.h"
#include "tile.h"

namespace shardline {
namespace {

// Tokens go through the whole weight a block at a time, staying in the second cache meanwhile.
constexpr Index kBlockBytes = 192 << 10;
// Fewer tokens than this would not hide the time taken to read the weight again.
constexpr Index kMinBlockTokens = 8 * kTileRows;

// The weights that a tile asks memory for while it computes: `step` bytes further at each input.
struct Lookahead {
  const char* start;
  Index step;
};

template <class Format>
struct Product {
  static constexpr Index kRowBytes = kPanelWidth * sizeof(typename Format::Bits);

  Rows x;
  Matrix weight;
  Array<float> bias;
  Rows out;

  void run() const {
    const Index panels = ceil_div(weight.outputs, kPanelWidth);
    if (x.count == 1 && kTileVectors < 4) return run_one_token(panels);
    const Index fitting = kBlockBytes / sizeof(float) / std::max<Index>(x.width, 1);
    const Index blocks = ceil_div(x.count, std::max(fitting, kMinBlockTokens));
    const Index tiles = ceil_div(x.count, kTileRows);
    parallel_for(blocks * panels, [&](Index item) {
      const Index block = item / panels;
      run_panel(item % panels, tiles, cut(tiles, blocks, block), cut(tiles, blocks, block + 1));
    });
  }

  // A lone token has too few sums in a narrow panel to hide their latency, so it takes several.
  void run_one_token(Index panels) const {
    constexpr int kAbreast = 3;
    parallel_for(ceil_div(panels, kAbreast), [&](Index item) {
      Index panel = item * kAbreast;
      if (panel + kAbreast <= panels) {
        return multiply<1, kAbreast>(0, panel, {bytes_of(panel + kAbreast), kRowBytes});
      }
      for (; panel < panels; ++panel) run_panel(panel, 1, 0, 1);
    });
  }

  // Each tile fetches its share of the next panel, so that memory is busy throughout.
  void run_panel(Index panel, Index tiles, Index first_tile, Index last_tile) const {
    const Index step = ceil_div(kRowBytes, last_tile - first_tile);
    for (Index tile = first_tile; tile < last_tile; ++tile) {
      const Index token = cut(x.count, tiles, tile);
      const Index fetched = std::min((tile - first_tile) * step, kRowBytes - step) * x.width;
      with_height(cut(x.count, tiles, tile + 1) - token, [&](auto height) {
        multiply<height(), 1>(token, panel, {bytes_of(panel + 1) + fetched, step});
      });
    }
  }

  template <int Height, int Panels>
  NOINLINE void multiply(Index token, Index panel, Lookahead ahead) const {
    constexpr int kVectors = Panels * kTileVectors;
    const Index inputs = x.width, stride = x.stride;
    const float* scalars = x[token];
    const auto* rows = panel_of<Format>(weight, panel);
    Tile<Height, kVectors> tile;
    for (Index i = 0; i < inputs; ++i, ahead.start += ahead.step) {
      Floats vectors[kVectors];
      UNROLLED for (int p = 0; p < Panels; ++p) {
        UNROLLED for (Index line = 0; line < kRowBytes; line += kCacheLine) {
          prefetch(ahead.start + p * inputs * kRowBytes + line);
        }
        Format::widen(rows + (p * inputs + i) * kPanelWidth, vectors + p * kTileVectors);
      }
      UNROLLED for (int r = 0; r < Height; ++r) tile.add(r, scalars[r * stride + i], vectors);
    }
    float sums[Height][kVectors * kLanes];
    tile.write(sums[0], kVectors * kLanes);
    const Index first = panel * kPanelWidth;
    const Index columns = std::min(Panels * kPanelWidth, weight.outputs - first);
    for (int r = 0; r < Height; ++r) {
      for_lanes(columns, [&](Lanes lanes) {
        const Floats sum = load(sums[r] + lanes.first);
        lanes.write(out[token + r] + first, bias ? sum + lanes.read(&bias[first]) : sum);
      });
    }
  }

  const char* bytes_of(Index panel) const {
    return reinterpret_cast<const char*>(panel_of<Format>(weight, panel));
  }
};

void linear(Rows x, Matrix weight, Array<float> bias, Rows out) {
  with_format(weight.dtype, [&](auto format) {
    Product<decltype(format)>{x, weight, bias, out}.run();
  });
}

}  // namespace
}  // namespace shardline
