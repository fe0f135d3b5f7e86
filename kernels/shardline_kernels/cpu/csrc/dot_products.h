// Dot products within a 32-bit lane: of four unsigned bytes with four signed ones, or of two pairs of
// bfloat16s. The integer ones are exact, so every instruction set gives the same sums.
#pragma once

#include "simd.h"

namespace shardline {
namespace {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kVnni = true;
#else
constexpr bool kVnni = false;
#endif

typedef std::int16_t SignedPairs __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Pairs __attribute__((vector_size(4 * kLanes)));

// With VNNI a lane is one sum. Without, it is two of 16 bits, for its first two bytes and its last
// two. Those may wrap on the way, but must end within range, and no code may be over 127.
INLINE Words add_dot_product(Words sums, Words codes, Words x) {
#if defined(__AVX512VNNI__)
  sums = (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
#elif defined(__AVXVNNI__)
  sums = (Words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
#elif defined(__AVX512F__)
  sums = (Words)((Pairs)sums + (Pairs)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x));
#elif defined(__AVX2__)
  sums = (Words)((Pairs)sums + (Pairs)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x));
#else
  const Pairs low = (Pairs)((SignedPairs)((Pairs)x << 8) >> 8), high = (Pairs)((SignedPairs)x >> 8);
  sums = (Words)((Pairs)sums + ((Pairs)codes & 0xff) * low + ((Pairs)codes >> 8) * high);
#endif
#if defined(__x86_64__)
  asm("" : "+v"(sums));  // or GCC reorders a tile's additions, and runs out of registers
#endif
  return sums;
}

// What such sums start from, if each byte that they will meet is to count as `zero` less. `low` and
// `high` add up the x's that are first or second in their lane, and third or fourth.
INLINE std::uint32_t starting_sum(int zero, int low, int high) {
  if (kVnni) return -zero * (low + high);
  return static_cast<std::uint16_t>(-zero * low) | static_cast<std::uint32_t>(-zero * high) << 16;
}

// Each lane's whole sum, times `Factor`.
template <int Factor = 1>
INLINE Mask total_of(Words sums) {
  if (kVnni) return (Mask)sums * Factor;
#if defined(__AVX512F__)
  return (Mask)_mm512_madd_epi16((__m512i)sums, (__m512i)(Pairs{} + std::uint16_t{Factor}));
#elif defined(__AVX2__)
  return (Mask)_mm256_madd_epi16((__m256i)sums, (__m256i)(Pairs{} + std::uint16_t{Factor}));
#else
  return (((Mask)(sums << 16) >> 16) + ((Mask)sums >> 16)) * Factor;
#endif
}

// Replaces each byte, which is below 16, by that entry of a table. It repeats to fill a vector.
INLINE Words look_up(const std::uint8_t* table, Words bytes) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(load<__m512i>(table), (__m512i)bytes);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(load<__m256i>(table), (__m256i)bytes);
#else
  typedef std::uint8_t Each __attribute__((vector_size(4 * kLanes)));
  Each each = (Each)bytes;
  for (int i = 0; i < 4 * kLanes; ++i) each[i] = table[each[i]];
  return (Words)each;
#endif
}

#if defined(__AVX512BF16__)
INLINE Floats multiply_add_pairs(Floats a, Floats b, Floats c) {
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
#endif

}  // namespace
}  // namespace shardline
