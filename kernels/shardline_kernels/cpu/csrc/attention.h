// Causal attention over cached pages. A query's result is its spans' Partials, absorbed in order.
// Spans start at fixed positions, so prefill and decode do the same arithmetic on any thread.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "indices.h"
#include "pool.h"
#include "scratch.h"
#include "span.h"

namespace shardline {
namespace {

// How many queries go over a span while it is in the processor's cache.
constexpr Index kRunQueries = 16 * kTileRows;

// Consecutive tokens that see the same spans, with one KV head. They are of one sequence, or of
// several that begin with the same pages, which are then read once for all of them.
struct Run {
  Index first_token, tokens, head, first_span, last_span;
};

template <class Element>
struct Attention {
  Rows q;
  Cache cache;
  Batch batch;
  float scale;
  Rows out;
  Scoring scoring;
  float softcap;  // 0 for none
  Index group = q.width / cache.head_size / cache.kv_heads;
  Index partial_size = Partial::size(cache.head_size);
  std::vector<Run> runs = plan();

  std::vector<Run> plan() const {
    const Index limit = std::max<Index>(kRunQueries / group, 1);
    std::vector<Run> planned;
    for (Index first = 0, last; first < q.count; first = last) {
      last = first + 1;
      while (last < q.count && last - first < limit && continues_run(last)) ++last;
      for (Index head = 0; head < cache.kv_heads; ++head) {
        planned.push_back({first, last - first, head, oldest(first) / kSpanTokens,
                           batch.positions[first] / kSpanTokens});
      }
    }
    return planned;
  }

  bool continues_run(Index token) const {
    return batch.positions[token] / kSpanTokens == batch.positions[token - 1] / kSpanTokens &&
           oldest(token) / kSpanTokens == oldest(token - 1) / kSpanTokens &&
           joins_previous(token, 0);
  }

  // Whether a token can go over a span together with the one before it.
  bool joins_previous(Index token, Index span) const {
    if (batch.rows[token] == batch.rows[token - 1]) {
      return batch.positions[token] == batch.positions[token - 1] + 1;
    }
    const auto *own = batch.pages_of(token), *other = batch.pages_of(token - 1);
    const Index first = span * kSpanPages;
    return span < batch.positions[token] / kSpanTokens && oldest(token) + oldest(token - 1) == 0 &&
           std::equal(own + first, own + first + kSpanPages, other + first);
  }

  // The first position that a token sees.
  Index oldest(Index token) const {
    const Index position = batch.positions[token], window = scoring.window;
    return scoring.chunked ? position / window * window : std::max<Index>(position + 1 - window, 0);
  }

  void share_out_runs() const {
    parallel_for(runs.size(), [&](Index item) {
      static thread_local Scratch scratch;
      const Run& run = runs[item];
      float* const so_far = scratch.reserve(2 * floats_of(run));
      float* const next = so_far + floats_of(run);
      attend_span(run, run.first_span, so_far);
      for (Index span = run.first_span + 1; span <= run.last_span; ++span) {
        attend_span(run, span, next);
        absorb(run, so_far, next);
      }
      finish(run, so_far);
    });
  }

  // For when runs are too few to keep the threads evenly busy, as when one sequence decodes.
  void share_out_spans() const {
    struct Item {
      const Run* run;
      Index span, offset;
    };
    std::vector<Item> items;
    Index floats = 0;
    for (const Run& run : runs) {
      for (Index span = run.first_span; span <= run.last_span; ++span, floats += floats_of(run)) {
        items.push_back({&run, span, floats});
      }
    }
    static thread_local Scratch scratch;
    float* partials = scratch.reserve(floats);
    parallel_for(items.size(), [&](Index i) {
      attend_span(*items[i].run, items[i].span, partials + items[i].offset);
    });
    for (const Run& run : runs) {
      const Index spans = run.last_span + 1 - run.first_span;
      for (Index i = 1; i < spans; ++i) absorb(run, partials, partials + i * floats_of(run));
      finish(run, partials);
      partials += spans * floats_of(run);
    }
  }

  void attend_span(const Run& run, Index index, float* partials) const {
    const Run& after = &run != &runs.back() ? (&run)[1] : run;
    const Index end = run.first_token + run.tokens;
    for (Run part = part_of(run, run.first_token, index);;) {
      const Index token = part.first_token + part.tokens;
      const bool same_run = token < end || index < run.last_span;
      const Index next_index = token < end ? index : same_run ? index + 1 : after.first_span;
      const Run& owner = same_run ? run : after;
      const Run next = part_of(owner, token < end ? token : owner.first_token, next_index);
      attend_part(part, index, pages_of(next, next_index), partials);
      if (token == end) return;
      partials += floats_of(part);
      part = next;
    }
  }

  // Those of a run's tokens, from `first` on, that have the same pages in a span.
  Run part_of(const Run& run, Index first, Index span) const {
    Index last = first + 1;
    while (last < run.first_token + run.tokens && joins_previous(last, span)) ++last;
    return {first, last - first, run.head, run.first_span, run.last_span};
  }

  void attend_part(const Run& run, Index index, const SpanPages<Element>& next, float* partials) const {
    const SpanPages<Element> pages = pages_of(run, index);
    Span<Element> span(cache, pages, next, scale, softcap);
    const Index count = run.tokens * group, tiles = ceil_div(count, kTileRows);
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index first = cut(count, tiles, tile), last = cut(count, tiles, tile + 1);
      Query queries[kTileRows];
      for (Index i = first; i < last; ++i) {
        const Index token = run.first_token + i / group;
        queries[i - first] = {head_of(q, run, i), begin(token, index), end(token, index)};
      }
      with_height(last - first, [&](auto height) {
        float* const results = partials + first * partial_size;
        tile == 0 ? span.template attend<height(), true>(queries, results)
                  : span.template attend<height(), false>(queries, results);
      });
    }
  }

  void absorb(const Run& run, float* so_far, float* next) const {
    for (Index i = 0; i < floats_of(run); i += partial_size) {
      Partial{so_far + i}.absorb({next + i}, cache.head_size);
    }
  }

  void finish(const Run& run, float* partials) const {
    for (Index i = 0; i < run.tokens * group; ++i) {
      const Partial partial{partials + i * partial_size};
      const float* sinks = scoring.sinks;
      const float sunk = sinks ? std::exp(sinks[run.head * group + i % group] - partial.peak()) : 0;
      const float inverse = 1 / (partial.total() + sunk);
      float* head = head_of(out, run, i);
      for_lanes(cache.head_size,
                [&](Lanes lanes) { lanes.write(head, lanes.read(partial.values()) * inverse); });
    }
  }

  Index begin(Index token, Index span) const {
    return std::max<Index>(oldest(token) - span * kSpanTokens, 0);
  }

  Index end(Index token, Index span) const {
    return std::min(batch.positions[token] + 1 - span * kSpanTokens, kSpanTokens);
  }

  SpanPages<Element> pages_of(const Run& run, Index span) const {
    const Index last = run.first_token + run.tokens - 1;
    return {cache, batch.pages_of(last) + span * kSpanPages, run.head, end(last, span)};
  }

  float* head_of(const Rows& rows, const Run& run, Index query) const {
    return rows[run.first_token + query / group] +
           (run.head * group + query % group) * cache.head_size;
  }

  Index floats_of(const Run& run) const { return run.tokens * group * partial_size; }
};

void paged_attention(Rows q, Cache cache, Batch batch, float scale, Rows out, Scoring scoring,
                     float softcap) {
  if (q.width == 0) return;
  check_batch(batch, q.count, cache);
  with_element(cache, [&](auto element) {
    const Attention<decltype(element)> attention{q, cache, batch, scale, out, scoring, softcap};
    const bool few_runs = static_cast<Index>(attention.runs.size()) < 4 * thread_count();
    few_runs ? attention.share_out_spans() : attention.share_out_runs();
  });
}

}  // namespace
}  // namespace shardline
