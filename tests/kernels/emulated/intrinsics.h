// Replaces intrinsics, so that the kernels of every x86 instruction set can run on
// any processor with AVX2. Each function does, lane by lane, what Intel's manual says of it.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulated {

template <class Element, class Vector>
struct Lanes {
  static constexpr int kCount = sizeof(Vector) / sizeof(Element);
  Element at[kCount];

  Lanes() = default;
  explicit Lanes(Vector v) { std::memcpy(at, &v, sizeof v); }
  Element& operator[](int i) { return at[i]; }
  operator Vector() const {
    Vector v;
    std::memcpy(&v, at, sizeof v);
    return v;
  }
};

template <class Vector>
Vector dpbusd(Vector sums, Vector a, Vector b) {
  Lanes<std::uint32_t, Vector> out(sums);
  Lanes<std::uint8_t, Vector> left(a);
  Lanes<std::int8_t, Vector> right(b);
  for (int i = 0; i < left.kCount; ++i) out[i / 4] += left[i] * right[i];
  return out;
}

inline __m512 dpbf16(__m512 sums, __m512bh a, __m512bh b) {
  Lanes<std::uint16_t, __m512bh> left(a), right(b);
  const auto flushed = [](float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 * x : x; };
  const auto widened = [&](std::uint32_t bits) {
    return flushed(Lanes<float, std::uint32_t>(bits << 16)[0]);
  };
  for (int i = 0; i < 16; ++i) {
    for (const int half : {2 * i + 1, 2 * i}) {
      sums[i] = flushed(std::fma(widened(left[half]), widened(right[half]), flushed(sums[i])));
    }
  }
  return sums;
}

// Most are their AVX2 instruction, on each half.
template <class Out, class Op, class... In>
Out by_halves(Op op, In... in) {
  Lanes<decltype(op(0, in...)), Out> out;
  for (int half = 0; half < 2; ++half) out[half] = op(half, in...);
  return out;
}

template <class Half, class Vector>
Half half_of(Vector v, int half) {
  return Lanes<Half, Vector>(v)[half];
}

}  // namespace emulated

#define HALVES(Out, call, ...) \
  emulated::by_halves<Out>([](int h, auto... v) { return call; }, __VA_ARGS__)
#define HALF(Type) emulated::half_of<Type>(v, h)...

#undef _mm256_dpbusd_avx_epi32
#undef _mm512_maskz_cvtps_ph
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_fmadd_ps(a, b, c) HALVES(__m512, _mm256_fmadd_ps(HALF(__m256)), a, b, c)
#define _mm512_maddubs_epi16(a, b) HALVES(__m512i, _mm256_maddubs_epi16(HALF(__m256i)), a, b)
#define _mm512_madd_epi16(a, b) HALVES(__m512i, _mm256_madd_epi16(HALF(__m256i)), a, b)
#define _mm512_shuffle_epi8(a, b) HALVES(__m512i, _mm256_shuffle_epi8(HALF(__m256i)), a, b)
#define _mm512_maskz_cvtph_ps(all, a) HALVES(__m512, _mm256_cvtph_ps(HALF(__m128i)), a)
#define _mm512_maskz_cvtps_ph(all, a, rounding) HALVES(__m256i, [](__m256 x) { return _mm256_cvtps_ph(x, rounding); }(HALF(__m256)), a)
#define _mm512_movepi32_mask(a) (_mm256_movemask_ps(emulated::half_of<__m256>(a, 0)) | _mm256_movemask_ps(emulated::half_of<__m256>(a, 1)) << 8)

// The compiler cannot pin a vector that is wider than its registers.
#define asm(...)
