// Vectors of the unit's native width. All that differs between instruction sets is in this file and
// in dot_products.h.
#pragma once

#include <cstring>
#include <limits>

#include "ops.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A tile stays in registers only if its loops are unrolled in a function of its own.
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define IN_FOURS _Pragma("GCC unroll 4")

namespace shardline {
namespace {

// A register tile of sums leaves just enough registers for its operands: 24 of 32, or 12 of 16.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;
#else
constexpr int kLanes = 4, kTileRows = 5, kTileVectors = 2;
#endif

constexpr Index kTileWidth = kTileVectors * kLanes;
constexpr Index kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Mask __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint64_t Longs __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef std::int16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef std::int8_t Bytes __attribute__((vector_size(kLanes)));

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

// Into the second cache: what is fetched ahead would crowd the first.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE Floats broadcast(float x) { return x - Floats{}; }

// a * b + c, rounded once wherever the processor can.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE Floats widen_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Words bits = __builtin_convertvector(halves, Words);
  const Mask size = (Mask)(bits & 0x7fff);
  const Floats normal = (Floats)((size << 13) + ((127 - 15) << 23));
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24f;
  const Words finite = (Words)(size < 0x400 ? subnormal : normal);
  return (Floats)(finite | ((Words)(size >= 0x7c00) & 0x7f800000) | (bits >> 15 << 31));
#endif
}

// To the nearest even. Values too large for float16 become its largest.
INLINE Halves narrow_to_float16(Floats v) {
  v = v > 65504.f ? broadcast(65504.f) : v;
  v = v < -65504.f ? broadcast(-65504.f) : v;
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Halves)vcvt_f16_f32(v);
#else
  const Words size = (Words)v & 0x7fffffff;
  const Words normal = ((size + 0xfff + (size >> 13 & 1)) >> 13) - ((127 - 15) << 10);
  // Above one half, float32 is spaced as float16's subnormals are, so the sum does the rounding.
  const Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;
  const Words finite = (Floats)size < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector((v == v ? finite : Words{} + 0x7e00) | (Words)v >> 31 << 15, Halves);
#endif
}

// Each lane's lowest byte.
INLINE Bytes narrow_to_bytes(Mask v) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // where the compiler would take them one by one
  const __m256i fours = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m128i eight =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
  return load<Bytes>(&eight);
#else
  return __builtin_convertvector(v, Bytes);
#endif
}

// To the nearest even, for magnitudes below 2^22.
INLINE Floats round_to_integer(Floats v) { return v + 0x1.8p23f - 0x1.8p23f; }

INLINE Floats magnitude(Floats v) { return (Floats)((Words)v & 0x7fffffff); }

INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  std::uint64_t pairs[kLanes / 2], found = 0;
  std::memcpy(pairs, &mask, sizeof mask);
  for (const std::uint64_t pair : pairs) found |= pair;
  return found;
#endif
}

INLINE Mask lanes_below(Index count) {
  constexpr std::int32_t kOrdinals[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Mask>(kOrdinals) < static_cast<std::int32_t>(count);
}

// A NaN in `b` loses.
INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }

INLINE float max_of_lanes(Floats v) {
  float result = v[0];
  for (int i = 1; i < kLanes; ++i) result = v[i] > result ? v[i] : result;
  return result;
}

INLINE float sum_of_lanes(Floats v) {
  float result = v[0];
  for (int i = 1; i < kLanes; ++i) result += v[i];
  return result;
}

// Folds the lanes in halves with `join`, which is much quicker than taking them one by one.
template <int Count = kLanes, class Element, class Vector, class Join>
INLINE Element fold(Vector v, Element first, Join join) {
  if constexpr (Count == 2) {
    return join(first, join(v[0], v[1]));
  } else {
    typedef Element Half __attribute__((vector_size(Count / 2 * sizeof(Element))));
    const Half low = load<Half>(&v), high = load<Half>(reinterpret_cast<char*>(&v) + sizeof low);
    return fold<Count / 2>(join(low, high), first, join);
  }
}

// Up to one vector of a row. A row's ragged end goes through the same arithmetic as the rest.
struct Lanes {
  Index first, count;

  INLINE Floats read(const float* row, float padding = 0) const {
    if (count == kLanes) return load(row + first);
    Floats v = broadcast(padding);
    std::memcpy(&v, row + first, count * sizeof(float));
    return v;
  }

  INLINE void write(float* row, Floats v) const {
    if (count == kLanes) return store(row + first, v);
    const Floats spilled = v;
    std::memcpy(row + first, &spilled, count * sizeof(float));
  }
};

template <class Visit>
INLINE __attribute__((flatten)) void for_lanes(Index width, Visit visit) {
  Index first = 0;
  for (; first + kLanes <= width; first += kLanes) visit(Lanes{first, kLanes});
  if (first < width) visit(Lanes{first, width - first});
}

}  // namespace
}  // namespace shardline
