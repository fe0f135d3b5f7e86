// Attention over one span: a fixed stretch of a sequence's positions, for one KV head.
#pragma once

#include <algorithm>

#include "cache.h"
#include "exponential.h"
#include "tile.h"

namespace shardline {
namespace {

constexpr Index kSpanTokens = 256;
constexpr Index kSpanPages = kSpanTokens / kPageTokens;

// A query's attention over some spans, not yet normalised. It views `size` floats.
struct Partial {
  float* data;

  static constexpr Index size(Index head_size) {
    return (1 + ceil_div(head_size, kLanes)) * kLanes;
  }

  float& peak() const { return data[0]; }          // the highest score
  float& total() const { return data[1]; }         // the sum of exp(score - peak)
  float* values() const { return data + kLanes; }  // the values, weighted by those terms

  void absorb(Partial next, Index head_size) const {
    const float highest = std::max(peak(), next.peak());
    const Floats own = exp_nonpositive(broadcast(peak() - highest));
    const Floats other = exp_nonpositive(broadcast(next.peak() - highest));
    for (Index i = 0; i < head_size; i += kLanes) {
      store(values() + i, multiply_add(load(values() + i), own, load(next.values() + i) * other));
    }
    total() = total() * own[0] + next.total() * other[0];
    peak() = highest;
  }
};

struct Query {
  const float* data;
  Index visible;  // how many of the span's tokens it attends to: at least one
};

class Span {
 public:
  Span(const Cache& cache, const std::int32_t* pages, Index head, Index tokens, float scale)
      : cache_(cache), scale_(scale) {
    // Tiles and prefetches may overhang the last page. They see it again, and are ignored.
    const Index last = (tokens - 1) / kPageTokens;
    for (Index page = 0; page < kSpanPages + kPagesAhead; ++page) {
      keys_[page] = keys_of(cache, pages[std::min(page, last)], head);
      values_[page] = values_of(cache, pages[std::min(page, last)], head);
    }
  }

  // Writes one Partial for each query. Queries come in order of position.
  template <int Height>
  void attend(const Query* queries, float* partials) {
    const Index stride = Partial::size(cache_.head_size);
    for (Index first = 0; first < queries[Height - 1].visible; first += kTileWidth) {
      fetched_ ? score<Height, false>(queries, first) : score<Height, true>(queries, first);
    }
    fetched_ = true;
    for (int r = 0; r < Height; ++r)
      soften(weights_[r], queries[r].visible, {partials + r * stride});
    float* out = Partial{partials}.values();
    const Index in_whole_strips = cache_.head_size / kStripWidth * kStripWidth;
    Index element = 0;
    for (; element + kTileWidth <= in_whole_strips; element += kTileWidth) {
      weigh<Height, kTileVectors>(queries, element, out + element, stride);
    }
    for (; element < cache_.head_size; element += kLanes) {
      weigh<Height, 1>(queries, element, out + element, stride);
    }
  }

 private:
  static constexpr Index kTileWidth = kTileVectors * kLanes;
  static constexpr Index kPagesAhead = ceil_div(kTileWidth, kPageTokens);

  // The first queries to pass also fetch these tokens' values, and the keys that come next.
  template <int Height, bool Fetch>
  __attribute__((noinline)) void score(const Query* queries, Index first) {
    const Index page = first / kPageTokens, slot = first % kPageTokens;
    Tile<Height, kTileVectors> tile;
    for (Index i = 0; i < cache_.head_size; ++i) {
      const Index line = i * kPageTokens;
      UNROLLED for (Index p = page; p < page + (Fetch ? kPagesAhead : 0); ++p) {
        __builtin_prefetch(values_[p] + line, 0, 2);
        __builtin_prefetch(keys_[p + kPagesAhead] + line, 0, 3);
      }
      Floats keys[kTileVectors];
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        keys[v] =
            load(keys_[page + v * kLanes / kPageTokens] + line + slot + v * kLanes % kPageTokens);
      }
      UNROLLED for (int r = 0; r < Height; ++r) tile.add(r, queries[r].data[i], keys);
    }
    tile.write(weights_[0] + first, kSpanTokens);
  }

  // Turns scores into weights. Those past `visible` may come from stale slots, so are never read.
  void soften(float* scores, Index visible, Partial partial) const {
    const float scale = scale_;
    Floats peaks = broadcast(-kInfinity), totals{};
    for (Index i = 0; i < visible; i += kLanes) {
      const Floats scaled =
          lanes_below(visible - i) ? load(scores + i) * scale : broadcast(-kInfinity);
      store(scores + i, scaled);
      peaks = max(peaks, scaled);
    }
    const float peak = max_of_lanes(peaks);
    for (Index i = 0; i < visible; i += kLanes) {
      const Floats weights = exp_nonpositive(load(scores + i) - peak);
      store(scores + i, weights);
      totals += weights;
    }
    partial.peak() = peak;
    partial.total() = sum_of_lanes(totals);
  }

  template <int Height, int Vectors>
  __attribute__((noinline)) void weigh(const Query* queries, Index element, float* out,
                                       Index stride) const {
    const Index width = Vectors == 1 ? strip_width(cache_, element) : kStripWidth;
    const Index offset = value_offset(element), shared = queries[0].visible;
    Tile<Height, Vectors> tile;
    Floats values[Vectors];
    for (Index first = 0; first < shared; first += kPageTokens) {
      const float* from = values_[first / kPageTokens] + offset;
      const Index last = std::min(first + kPageTokens, shared);
      for (Index token = first; token < last; ++token, from += width) {
        UNROLLED for (int v = 0; v < Vectors; ++v) values[v] =
            load(from + value_offset(v * kLanes));
        UNROLLED for (int r = 0; r < Height; ++r) tile.add(r, weights_[r][token], values);
      }
    }
    // A query skips the tokens after its own. A weight of zero would not do: 0 * inf is NaN.
    for (Index token = shared; token < queries[Height - 1].visible; ++token) {
      const float* from = values_[token / kPageTokens] + offset + token % kPageTokens * width;
      UNROLLED for (int v = 0; v < Vectors; ++v) values[v] = load(from + value_offset(v * kLanes));
      UNROLLED for (int r = 1; r < Height; ++r) {
        if (token < queries[r].visible) tile.add(r, weights_[r][token], values);
      }
    }
    tile.write(out, stride);
  }

  alignas(kCacheLine) float weights_[kTileRows][kSpanTokens];
  const float* keys_[kSpanPages + kPagesAhead];
  const float* values_[kSpanPages + kPagesAhead];
  const Cache cache_;
  const float scale_;
  bool fetched_ = false;
};

}  // namespace
}  // namespace shardline
