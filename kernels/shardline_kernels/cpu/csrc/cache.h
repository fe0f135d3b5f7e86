// The KV cache's layout, and the op that writes it. For each page and KV head it holds
//   values, in strips of 16 elements of the head (the last may be narrower): [strips, tokens, 16]
//   keys, transposed so that a vector spans tokens:                          [head_size, tokens]
// So both of attention's matmuls read whole cache lines in order. Values come first, so that a
// vector which overhangs a narrow strip still lies within the cache.
#pragma once

#include <algorithm>

#include "indices.h"
#include "pool.h"
#include "rope.h"

namespace shardline {
namespace {

constexpr Index kStripWidth = 16;

// Its elements are floats, or the bits of float16s.
template <class Visit>
void with_element(const Cache& cache, Visit visit) {
  cache.dtype == Dtype::kFloat16 ? visit(std::uint16_t{}) : visit(float{});
}

INLINE Floats read_cached(const float* from) { return load(from); }
INLINE Floats read_cached(const std::uint16_t* from) { return widen_float16(load<Halves>(from)); }

INLINE Floats as_cached(float, Floats v) { return v; }
INLINE Halves as_cached(std::uint16_t, Floats v) { return narrow_to_float16(v); }

template <class Element>
INLINE Element* values_of(const Cache& cache, Index page, Index head) {
  return static_cast<Element*>(cache.data) + page * cache.page_stride + head * cache.head_stride;
}

template <class Element>
INLINE Element* keys_of(const Cache& cache, Index page, Index head) {
  return values_of<Element>(cache, page, head) + kPageTokens * cache.head_size;
}

// The width of the strip that holds a head's `element`.
INLINE Index strip_width(const Cache& cache, Index element) {
  return std::min(kStripWidth, cache.head_size - element / kStripWidth * kStripWidth);
}

// Where a page's first token has a head's `element`, among the values.
constexpr Index value_offset(Index element) {
  return element / kStripWidth * kStripWidth * kPageTokens + element % kStripWidth;
}

template <class Element>
void write_slot(const Cache& cache, Index page, Index slot, const float* k, const float* v) {
  const Index size = cache.head_size;
  for (Index head = 0; head < cache.kv_heads; ++head, k += size, v += size) {
    Element* const keys = keys_of<Element>(cache, page, head) + slot;
    Element* const values = values_of<Element>(cache, page, head);
    for_lanes(size, [&](Lanes lanes) {
      const auto key = as_cached(Element{}, lanes.read(k)), value = as_cached(Element{}, lanes.read(v));
      for (Index i = 0; i < lanes.count; ++i) keys[(lanes.first + i) * kPageTokens] = key[i];
      Element* to = values + value_offset(lanes.first) + slot * strip_width(cache, lanes.first);
      std::memcpy(to, &value, lanes.count * sizeof(Element));
    });
  }
}

void rotate_and_cache(Rows q, Rows k, Rows v, Table<float> rope, Batch batch, Cache cache) {
  check_batch(batch, q.count, cache);
  if (rope) check_positions(batch, q.count, rope);
  parallel_rows(q.count, q.width + k.width + v.width, [&](Index token) {
    const Index position = batch.positions[token];
    if (rope) {
      rotate_heads(q[token], q.width, cache.head_size, rope[position]);
      rotate_heads(k[token], k.width, cache.head_size, rope[position]);
    }
    const Index page = batch.pages_of(token)[position / kPageTokens];
    with_element(cache, [&](auto element) {
      write_slot<decltype(element)>(cache, page, position % kPageTokens, k[token], v[token]);
    });
  });
}

}  // namespace
}  // namespace shardline
