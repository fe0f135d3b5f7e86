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
constexpr Index kTilePages = ceil_div(kTileWidth, kPageTokens);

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

// Where a span's pages are. Tiles may overhang the last page: they see it again, and ignore it.
struct SpanPages {
  static constexpr Index kCount = kSpanPages + kTilePages;

  const float* keys[kCount];
  const float* values[kCount];

  SpanPages(const Cache& cache, const std::int32_t* pages, Index head, Index tokens) {
    for (Index i = 0; i < kCount; ++i) {
      const Index page = pages[std::min(i, (tokens - 1) / kPageTokens)];
      keys[i] = keys_of(cache, page, head);
      values[i] = values_of(cache, page, head);
    }
  }
};

// The first queries over a span keep memory busy throughout: while they score keys they fetch the
// values and the keys just ahead, and while they weigh values they fetch the next span's keys.
class Span {
 public:
  Span(const Cache& cache, const SpanPages& pages, const SpanPages& next, float scale)
      : cache_(cache), pages_(pages), next_(next), scale_(scale) {}

  // Writes one Partial for each query. Queries come in order of position.
  template <int Height, bool Fetch>
  void attend(const Query* queries, float* partials) {
    const Index stride = Partial::size(cache_.head_size);
    for (Index first = 0; first < queries[Height - 1].visible; first += kTileWidth) {
      score<Height, Fetch>(queries, first);
    }
    soften<Height>(queries, partials, stride);
    float* out = Partial{partials}.values();
    const Index in_whole_strips = cache_.head_size / kStripWidth * kStripWidth;
    Index element = 0;
    for (; element + kTileWidth <= in_whole_strips; element += kTileWidth) {
      weigh<Height, kTileVectors, Fetch>(queries, element, out + element, stride);
    }
    for (; element < cache_.head_size; element += kLanes) {
      weigh<Height, 1, Fetch>(queries, element, out + element, stride);
    }
  }

 private:
  template <int Height, bool Fetch>
  NOINLINE void score(const Query* queries, Index first) {
    const Index page = first / kPageTokens, slot = first % kPageTokens;
    Tile<Height, kTileVectors> tile;
    for (Index i = 0; i < cache_.head_size; ++i) {
      const Index line = i * kPageTokens;
      UNROLLED for (Index p = 0; p < (Fetch ? kTilePages : 0); ++p) {
        prefetch(pages_.values[page + p] + line);
        prefetch(pages_.keys[page + p + kTilePages] + line);
      }
      Floats keys[kTileVectors];
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        keys[v] = load(pages_.keys[page + v * kLanes / kPageTokens] + line + slot +
                       v * kLanes % kPageTokens);
      }
      UNROLLED for (int r = 0; r < Height; ++r) tile.add(r, queries[r].data[i], keys);
    }
    tile.write(weights_[0] + first, kSpanTokens);
  }

  // Turns scores into weights. Those that a query cannot see may come from stale slots.
  template <int Height>
  void soften(const Query* queries, float* partials, Index stride) {
    const Index tokens = queries[Height - 1].visible;
    const float scale = scale_;
    Floats peaks[Height], totals[Height] = {};
    UNROLLED for (int r = 0; r < Height; ++r) peaks[r] = broadcast(-kInfinity);
    for (Index i = 0; i < tokens; i += kLanes) {
      const bool all_visible = i + kLanes <= queries[0].visible;
      UNROLLED for (int r = 0; r < Height; ++r) {
        Floats scores = load(weights_[r] + i) * scale;
        if (!all_visible)
          scores = lanes_below(queries[r].visible - i) ? scores : broadcast(-kInfinity);
        store(weights_[r] + i, scores);
        peaks[r] = max(peaks[r], scores);
      }
    }
    UNROLLED for (int r = 0; r < Height; ++r) peaks[r] = broadcast(max_of_lanes(peaks[r]));
    for (Index i = 0; i < tokens; i += kLanes) {
      UNROLLED for (int r = 0; r < Height; ++r) {
        const Floats weights = exp_nonpositive(load(weights_[r] + i) - peaks[r]);
        store(weights_[r] + i, weights);
        totals[r] += weights;
      }
    }
    UNROLLED for (int r = 0; r < Height; ++r) {
      const Partial partial{partials + r * stride};
      partial.peak() = peaks[r][0];
      partial.total() = sum_of_lanes(totals[r]);
    }
  }

  template <int Height, int Vectors, bool Fetch>
  NOINLINE void weigh(const Query* queries, Index element, float* out, Index stride) const {
    const Index width = Vectors == 1 ? strip_width(cache_, element) : kStripWidth;
    const Index offset = value_offset(element), shared = queries[0].visible;
    Tile<Height, Vectors> tile;
    Floats values[Vectors];
    for (Index first = 0; first < shared; first += kPageTokens) {
      const float* from = pages_.values[first / kPageTokens] + offset;
      const float* ahead = next_.keys[first / kPageTokens] + offset;
      const Index last = std::min(first + kPageTokens, shared);
      for (Index token = first; token < last; ++token, from += width, ahead += width) {
        UNROLLED for (Index i = 0; i < (Fetch ? Vectors * kLanes : 0); i += kStripWidth) {
          prefetch(ahead + value_offset(i));
        }
        UNROLLED for (int v = 0; v < Vectors; ++v) values[v] =
            load(from + value_offset(v * kLanes));
        UNROLLED for (int r = 0; r < Height; ++r) tile.add(r, weights_[r][token], values);
      }
    }
    // A query skips the tokens after its own. A weight of zero would not do: 0 * inf is NaN.
    for (Index token = shared; token < queries[Height - 1].visible; ++token) {
      const float* from = pages_.values[token / kPageTokens] + offset + token % kPageTokens * width;
      UNROLLED for (int v = 0; v < Vectors; ++v) values[v] = load(from + value_offset(v * kLanes));
      UNROLLED for (int r = 1; r < Height; ++r) {
        if (token < queries[r].visible) tile.add(r, weights_[r][token], values);
      }
    }
    tile.write(out, stride);
  }

  alignas(kCacheLine) float weights_[kTileRows][kSpanTokens];
  const Cache cache_;
  const SpanPages &pages_, &next_;
  const float scale_;
};

}  // namespace
}  // namespace shardline
