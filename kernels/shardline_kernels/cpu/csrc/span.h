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
  Index begin, end;  // which of the span's tokens it attends to: at least one

  INLINE bool sees(Index token) const { return begin <= token && token < end; }
  INLINE Mask sees_lanes(Index first) const {
    return lanes_below(end - first) & ~lanes_below(begin - first);
  }
};

// Where a span's pages are. Tiles may overhang the last page: they see it again, and ignore it.
template <class Element>
struct SpanPages {
  static constexpr Index kCount = kSpanPages + kTilePages;

  const Element* keys[kCount];
  const Element* values[kCount];

  SpanPages(const Cache& cache, const std::int32_t* pages, Index head, Index tokens) {
    for (Index i = 0; i < kCount; ++i) {
      const Index page = pages[std::min(i, (tokens - 1) / kPageTokens)];
      keys[i] = keys_of<Element>(cache, page, head);
      values[i] = values_of<Element>(cache, page, head);
    }
  }
};

// The first queries over a span keep memory busy throughout: while they score keys they fetch the
// values and the keys just ahead, and while they weigh values they fetch the next span's keys.
template <class Element>
class Span {
 public:
  using Pages = SpanPages<Element>;

  Span(const Cache& cache, const Pages& pages, const Pages& next, float scale,
       float softcap)
      : cache_(cache), pages_(pages), next_(next), scale_(scale), softcap_(softcap) {}

  // Writes one Partial for each query. Queries come in order of position.
  template <int Height, bool Fetch>
  void attend(const Query* queries, float* partials) {
    const Index stride = Partial::size(cache_.head_size);
    const Index begin = queries[0].begin / kTileWidth * kTileWidth, end = queries[Height - 1].end;
    for (Index first = begin; first < end; first += kTileWidth)
      score<Height, Fetch>(queries, first);
    if (softcap_) scale_and_cap(Height, begin, end);
    soften<Height>(queries, begin, end, softcap_ ? 1 : scale_, partials, stride);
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
    IN_FOURS for (Index i = 0; i < cache_.head_size; ++i) {
      const Index line = i * kPageTokens;
      UNROLLED for (Index p = 0; p < (Fetch ? kTilePages : 0); ++p) {
        prefetch(pages_.values[page + p] + line);
        prefetch(pages_.keys[page + p + kTilePages] + line);
      }
      Floats keys[kTileVectors];
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        keys[v] = read_cached(pages_.keys[page + v * kLanes / kPageTokens] + line + slot +
                       v * kLanes % kPageTokens);
      }
      UNROLLED for (int r = 0; r < Height; ++r) tile.add(r, queries[r].data[i], keys);
    }
    tile.write(weights_[0] + first, kSpanTokens);
  }

  NOINLINE void scale_and_cap(int height, Index begin, Index end) {
    const float scale = scale_, cap = softcap_;
    for (int r = 0; r < height; ++r) {
      for (Index i = begin; i < end; i += kLanes) {
        store(weights_[r] + i, capped(load(weights_[r] + i) * scale, cap));
      }
    }
  }

  // Turns scores into weights. Those that a query cannot see may come from stale slots.
  template <int Height>
  void soften(const Query* queries, Index begin, Index end, float scale, float* partials,
              Index stride) {
    const Index shared_begin = queries[Height - 1].begin, shared_end = queries[0].end;
    Floats peaks[Height], totals[Height] = {};
    UNROLLED for (int r = 0; r < Height; ++r) peaks[r] = broadcast(-kInfinity);
    for (Index i = begin; i < end; i += kLanes) {
      const bool all_visible = shared_begin <= i && i + kLanes <= shared_end;
      UNROLLED for (int r = 0; r < Height; ++r) {
        Floats scores = load(weights_[r] + i) * scale;
        if (!all_visible) scores = queries[r].sees_lanes(i) ? scores : broadcast(-kInfinity);
        store(weights_[r] + i, scores);
        peaks[r] = max(peaks[r], scores);
      }
    }
    UNROLLED for (int r = 0; r < Height; ++r) peaks[r] = broadcast(max_of_lanes(peaks[r]));
    for (Index i = begin; i < end; i += kLanes) {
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
    const Index offset = value_offset(element);
    // Every query sees the tokens from `begin` to `end`.
    const Index begin = queries[Height - 1].begin, end = std::max(begin, queries[0].end);
    Tile<Height, Vectors> tile;
    weigh_edge(tile, queries, queries[0].begin, begin, offset, width);
    Index token = begin, start = offset + begin % kPageTokens * width;
    for (Index page = begin / kPageTokens; token < end; ++page, start = offset) {
      const Element *from = pages_.values[page] + start, *ahead = next_.keys[page] + start;
      const Index last = std::min((page + 1) * kPageTokens, end);
      IN_FOURS for (; token < last; ++token, from += width, ahead += width) {
        Floats values[Vectors];
        UNROLLED for (Index i = 0; i < (Fetch ? Vectors * kLanes : 0); i += kStripWidth) {
          prefetch(ahead + value_offset(i));
        }
        UNROLLED for (int v = 0; v < Vectors; ++v) values[v] =
            read_cached(from + value_offset(v * kLanes));
        UNROLLED for (int r = 0; r < Height; ++r) tile.add(r, weights_[r][token], values);
      }
    }
    weigh_edge(tile, queries, end, queries[Height - 1].end, offset, width);
    tile.write(out, stride);
  }

  // A query skips the tokens that it does not see. A weight of zero would not do: 0 * inf is NaN.
  template <int Height, int Vectors>
  INLINE void weigh_edge(Tile<Height, Vectors>& tile, const Query* queries, Index begin, Index end,
                         Index offset, Index width) const {
    for (Index token = begin; token < end; ++token) {
      const Element* from = pages_.values[token / kPageTokens] + offset + token % kPageTokens * width;
      Floats values[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) values[v] = read_cached(from + value_offset(v * kLanes));
      UNROLLED for (int r = 0; r < Height; ++r) {
        if (queries[r].sees(token)) tile.add(r, weights_[r][token], values);
      }
    }
  }

  alignas(kCacheLine) float weights_[kTileRows][kSpanTokens];
  const Cache cache_;
  const Pages &pages_, &next_;
  const float scale_, softcap_;
};

}  // namespace
}  // namespace shardline
