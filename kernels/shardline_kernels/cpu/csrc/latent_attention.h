// Attention whose heads all read one cached vector for each token: [pages, 1, tokens, width].
// A lane is a head, so both matmuls take the cache as it lies, a scalar at a time. As in
// attention.h, spans start at fixed positions and are absorbed in order.
#pragma once

#include <algorithm>
#include <vector>

#include "cache.h"
#include "exponential.h"
#include "scratch.h"
#include "tile.h"

namespace shardline {
namespace {

constexpr Index kLatentSpan = 6 * kPageTokens;

template <class Element>
INLINE Element* latent_of(const Cache& cache, const Batch& batch, Index token, Index position) {
  const Index page = batch.pages_of(token)[position / kPageTokens];
  return values_of<Element>(cache, page, 0) + position % kPageTokens * cache.head_size;
}

void cache_latents(Rows x, Batch batch, Cache cache) {
  check_batch(batch, x.count, cache);
  with_element(cache, [&](auto element) {
    parallel_rows(x.count, x.width, [&](Index token) {
      auto* slot = latent_of<decltype(element)>(cache, batch, token, batch.positions[token]);
      for_lanes(x.width, [&](Lanes lanes) {
        const auto cached = as_cached(element, lanes.read(x[token]));
        std::memcpy(slot + lanes.first, &cached, lanes.count * sizeof element);
      });
    });
  });
}

// Works on blocks of a token's heads. A partial result has a line for the peaks, one for the
// totals, and one for each element of the value.
template <int Vectors>
struct LatentAttention {
  static constexpr Index kHeads = Vectors * kLanes;
  using Line = Floats[Vectors];

  Rows q;
  Cache cache;
  Batch batch;
  float scale;
  Rows out;
  Index width = cache.head_size, heads = q.width / width, value_width = out.width / heads;
  Index blocks = ceil_div(heads, kHeads), lines = 2 + value_width;

  Index spans_of(Index item) const { return batch.positions[item / blocks] / kLatentSpan + 1; }

  void run() const {
    const Index items = q.count * blocks;
    if (items < 4 * thread_count()) {
      for (Index item = 0; item < items; ++item) share_out_spans(item);
      return;
    }
    parallel_for(items, [&](Index item) {
      static thread_local Scratch scratch;
      Line* const queries = scratch.reserve<Line>(width + 2 * lines);
      Line *const so_far = queries + width, *const next = so_far + lines;
      gather(item, queries);
      for (Index span = 0; span < spans_of(item); ++span) {
        attend(item / blocks, span, queries, span ? next : so_far);
        if (span) absorb(so_far, next);
      }
      finish(item, so_far);
    });
  }

  void share_out_spans(Index item) const {
    static thread_local Scratch scratch;
    const Index spans = spans_of(item);
    Line *const queries = scratch.reserve<Line>(width + spans * lines), *const all = queries + width;
    gather(item, queries);
    parallel_for(spans, [&](Index i) { attend(item / blocks, i, queries, all + i * lines); });
    for (Index i = 1; i < spans; ++i) absorb(all, all + i * lines);
    finish(item, all);
  }

  void gather(Index item, Line* queries) const {
    for (Index lane = 0; lane < kHeads; ++lane) {
      const float* head = q[item / blocks] + std::min(item % blocks * kHeads + lane, heads - 1) * width;
      for (Index i = 0; i < width; ++i) queries[i][lane / kLanes][lane % kLanes] = head[i];
    }
  }

  void attend(Index token, Index span, const Line* queries, Line* partial) const {
    const Index first = span * kLatentSpan;
    const Index count = std::min(batch.positions[token] + 1 - first, kLatentSpan);
    const float* keys[kLatentSpan];
    find_keys(token, first, count, keys);
    Line weights[kLatentSpan];
    multiply(count, width, queries, weights, [&](Index key, Index i) { return keys[key][i]; });
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      Floats peak = broadcast(-kInfinity), total{};
      for (Index key = 0; key < count; ++key) peak = max(peak, weights[key][v] *= scale);
      for (Index key = 0; key < count; ++key) {
        total += weights[key][v] = exp_nonpositive(weights[key][v] - peak);
      }
      partial[0][v] = peak, partial[1][v] = total;
    }
    multiply(value_width, count, weights, partial + 2,
             [&](Index i, Index key) { return keys[key][i]; });
  }

  void find_keys(Index token, Index first, Index count, const float** keys) const {
    static thread_local Scratch scratch;
    float* widened = scratch.reserve(kLatentSpan * width);
    for (Index key = 0; key < count; ++key, widened += width) {
      if (cache.dtype == Dtype::kFloat32) {
        keys[key] = latent_of<float>(cache, batch, token, first + key);
        continue;
      }
      const auto* stored = latent_of<std::uint16_t>(cache, batch, token, first + key);
      for_lanes(width, [&](Lanes lanes) {
        Halves halves{};
        std::memcpy(&halves, stored + lanes.first, lanes.count * sizeof *stored);
        lanes.write(widened, widen_float16(halves));
      });
      keys[key] = widened;
    }
  }

  // sums[row] is the sum, over i, of scalar(row, i) * terms[i].
  template <class Scalar>
  static NOINLINE void multiply(Index rows, Index depth, const Line* terms, Line* sums,
                                Scalar scalar) {
    for (Index first = 0; first < rows; first += kTileRows) {
      with_height(std::min<Index>(rows - first, kTileRows), [&](auto height) {
        constexpr int kHeight = height();
        Tile<kHeight, Vectors> tile;
        for (Index i = 0; i < depth; ++i) {
          UNROLLED for (int r = 0; r < kHeight; ++r) tile.add(r, scalar(first + r, i), terms[i]);
        }
        tile.write(reinterpret_cast<float*>(sums + first), kHeads);
      });
    }
  }

  void absorb(Line* so_far, const Line* next) const {
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Floats peak = max(so_far[0][v], next[0][v]);
      const Floats own = exp_nonpositive(so_far[0][v] - peak);
      const Floats other = exp_nonpositive(next[0][v] - peak);
      so_far[0][v] = peak;
      for (Index i = 1; i < lines; ++i) {
        so_far[i][v] = multiply_add(so_far[i][v], own, next[i][v] * other);
      }
    }
  }

  void finish(Index item, const Line* partial) const {
    const Index first = item % blocks * kHeads;
    for (Index lane = 0; lane < std::min(kHeads, heads - first); ++lane) {
      float* head = out[item / blocks] + (first + lane) * value_width;
      const float inverse = 1 / partial[1][lane / kLanes][lane % kLanes];
      for (Index i = 0; i < value_width; ++i) {
        head[i] = partial[2 + i][lane / kLanes][lane % kLanes] * inverse;
      }
    }
  }
};

void latent_attention(Rows q, Cache cache, Batch batch, float scale, Rows out) {
  if (q.width == 0) return;
  check_batch(batch, q.count, cache);
  const Index vectors = std::min<Index>(ceil_div(q.width / cache.head_size, kLanes), kTileVectors);
  with_height<kTileVectors>(vectors, [&](auto count) {
    LatentAttention<count()>{q, cache, batch, scale, out}.run();
  });
}

}  // namespace
}  // namespace shardline
