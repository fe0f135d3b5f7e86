// The register tile of integer matmuls. Each span of 16 or 32 columns is summed exactly, and the
// spans' sums are scaled and added in order. So a token's bits do not depend on its tile.
#pragma once

#include "quantize.h"
#include "tile.h"

namespace shardline {
namespace {

// Without VNNI a span's sums must fit 16 bits, so a byte is multiplied as two digits of 4 bits.
template <class Codes>
constexpr int kDigits = Codes::kBits == 8 && !kVnni ? 2 : 1;

// The zero of its highest digit.
template <class Codes>
constexpr int kDigitZero = kDigits<Codes> == 2 ? 8 : Codes::kZero;

// A panel as it is stored, unpacked in registers: for a tile that is the only one to read it.
template <class Codes>
struct Packed {
  static constexpr int kDigitCount = kDigits<Codes>;
  static constexpr Index kChunkWords = Codes::kBits * kPanelWidth;

  static INLINE Words read(const std::uint32_t* chunk, int step, int vector, int digit) {
    const Words bytes = Codes::unpack(chunk + vector * Codes::kBits * kLanes, step);
    return kDigitCount == 1 ? bytes : bytes >> (digit ? 0 : 4) & 0xf * kEachByte;
  }
};

// A panel with a byte for each digit, which several tiles share.
template <int Digits>
struct Unpacked {
  static constexpr int kDigitCount = Digits;
  static constexpr Index kChunkWords = kChunkSteps * Digits * kPanelWidth;

  static constexpr Index place(int step, int vector, int digit) {
    return ((vector * kChunkSteps + step) * Digits + digit) * kLanes;
  }

  static INLINE Words read(const std::uint32_t* chunk, int step, int vector, int digit) {
    return load<Words>(chunk + place(step, vector, digit));
  }

  template <class Codes>
  static void unpack(const std::uint32_t* from, Index chunks, std::uint32_t* to) {
    for (; chunks > 0; --chunks, from += Packed<Codes>::kChunkWords, to += kChunkWords) {
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        Words bytes[kChunkSteps * Digits];
        UNROLLED for (int i = 0; i < kChunkSteps * Digits; ++i) {
          bytes[i] = Packed<Codes>::read(from, i / Digits, v, i % Digits);
        }
        UNROLLED for (int i = 0; i < kChunkSteps * Digits; ++i) {
          store(reinterpret_cast<float*>(to + place(0, v, 0) + i * kLanes), (Floats)bytes[i]);
        }
      }
    }
  }
};

// What a tile multiplies.
struct PanelView {
  const std::uint32_t* codes;
  const float* scales;  // [spans, planes, kPanelWidth]
  Index chunks, planes;
  int zero;           // of its codes
  const char* ahead;  // weights that several tokens' tile asks memory for meanwhile,
  Index lines;        // so many cache lines at each chunk
};

template <int Height, int Span, class Source>
struct IntegerTile {
  static constexpr int kDigitCount = Source::kDigitCount, kSpanSteps = Span / 4;
  static constexpr int kVectors = kTileVectors / kDigitCount;  // at a time
  static constexpr Index kAheadBytes = 256 * kPanelWidth;

  using Totals = Tile<Height, kTileVectors>;

  // `x` is [spans, Height], and `out` is [Height, kPanelWidth].
  static NOINLINE void multiply(const QuantizedSpan<Span>* x, PanelView panel, float* out) {
    Totals totals = offsets_of(x, panel);
    for (Index chunk = 0; chunk < panel.chunks; ++chunk, panel.codes += Source::kChunkWords) {
      const Index lines = Height == 1 ? 0 : panel.lines;
      for (Index line = 0; line < lines; ++line, panel.ahead += kCacheLine) prefetch(panel.ahead);
      UNROLLED for (int step = 0; step < kChunkSteps; step += kSpanSteps) {
        UNROLLED for (int v = 0; v < kTileVectors; v += kVectors) add_span(totals, x, panel, step, v);
        x += Height;
        panel.scales += panel.planes * kPanelWidth;
      }
    }
    totals.write(out, kPanelWidth);
  }

  // Each offset, as it is once the codes are centred, times its span's activations.
  static INLINE Totals offsets_of(const QuantizedSpan<Span>* x, const PanelView& panel) {
    Totals totals;
    const Index spans = panel.planes == 2 ? panel.chunks * (kChunk / Span) : 0;
    for (Index span = 0; span < spans; ++span) {
      Floats offsets[kTileVectors];
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        const float* scale = panel.scales + span * 2 * kPanelWidth + v * kLanes;
        offsets[v] = multiply_add(load(scale), broadcast(panel.zero), load(scale + kPanelWidth));
      }
      UNROLLED for (int r = 0; r < Height; ++r) totals.add(r, x[span * Height + r].sum, offsets);
    }
    return totals;
  }

  // One token waits on memory. A wide panel's lines are asked for in turns: all at once, they stall.
  static INLINE void fetch_ahead(const std::uint32_t* chunk, int step) {
    constexpr int kLines = Source::kChunkWords * 4 / kCacheLine;
    constexpr int kTurns = kLines > 8 ? kChunkSteps : 1;
    if (step >= kTurns) return;
    const char* const ahead = reinterpret_cast<const char*>(chunk) + kAheadBytes;
    UNROLLED for (int i = step * kLines / kTurns; i < (step + 1) * kLines / kTurns; ++i) {
      prefetch(ahead + i * kCacheLine);
    }
  }

  static INLINE void add_span(Totals& totals, const QuantizedSpan<Span>* x, const PanelView& panel,
                              int first_step, int first_vector) {
    asm volatile("" : "+r"(x));  // or GCC keeps every broadcast for the next vector, on the stack
    Words sums[Height][kTileVectors];  // a column for each vector and digit
    UNROLLED for (int r = 0; r < Height; ++r) {
      UNROLLED for (int c = 0; c < kTileVectors; ++c) {
        sums[r][c] = Words{} + (c % kDigitCount ? 0 : x[r].start);
      }
    }
    UNROLLED for (int step = 0; step < kSpanSteps; ++step) {
      if (Height == 1 && first_vector == 0) fetch_ahead(panel.codes, first_step + step);
      Words codes[kTileVectors];
      UNROLLED for (int c = 0; c < kTileVectors; ++c) {
        codes[c] = Source::read(panel.codes, first_step + step, first_vector + c / kDigitCount,
                                c % kDigitCount);
      }
      UNROLLED for (int r = 0; r < Height; ++r) {
        const Words four = Words{} + load<std::uint32_t>(x[r].values + 4 * step);
        UNROLLED for (int c = 0; c < kTileVectors; ++c) {
          sums[r][c] = add_dot_product(sums[r][c], codes[c], four);
        }
      }
    }
    UNROLLED for (int r = 0; r < Height; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Words* digits = sums[r] + v * kDigitCount;
        const Mask sum = kDigitCount == 1 ? total_of(digits[0])
                                          : total_of<16>(digits[0]) + total_of(digits[1]);
        const Floats scale = load(panel.scales + (first_vector + v) * kLanes) * x[r].scale;
        Floats& total = totals.sums[r][first_vector + v];
        total = multiply_add(__builtin_convertvector(sum, Floats), scale, total);
      }
    }
  }
};

}  // namespace
}  // namespace shardline
