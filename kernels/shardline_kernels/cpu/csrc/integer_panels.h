// The layout of integer weights. A lane is an output, and a step is the four columns in its word.
//   codes        [panels, chunks of 32 columns, vectors, bits] vectors of words
//   scales       [panels, blocks, planes, kPanelWidth], and superscales likewise
// Eight bits are a word for each step. Fewer are four words that each hold two steps' low nibbles,
// and then words for the bits above those.
#pragma once

#include <algorithm>

#include "dot_products.h"
#include "panels.h"
#include "scratch.h"

namespace shardline {
namespace {

constexpr Index kChunk = 32;
constexpr int kChunkSteps = kChunk / 4;
constexpr std::uint32_t kEachByte = 0x01010101;

// FP4's values, doubled, and then raised by 16 as a 5-bit code is.
#define E2M1 16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4
alignas(kCacheLine) constexpr std::uint8_t kE2m1[] = {E2M1, E2M1, E2M1, E2M1};
#undef E2M1

template <int Bits, bool E2m1 = false>
struct Codes {
  static constexpr int kBits = Bits, kZero = E2m1 ? 16 : 1 << (Bits - 1);
  static constexpr int kHigh = Bits - 4, kStepsInWord = Bits == 6 ? 4 : 8;

  // One vector's bytes at a step of its chunk. Each is `kZero` more than the integer that it means.
  static INLINE Words unpack(const std::uint32_t* words, int step) {
    if (Bits == 8) return load<Words>(words + step * kLanes);
    const Words low = load<Words>(words + step / 2 * kLanes) >> step % 2 * 4 & 0xf * kEachByte;
    if (Bits == 4) return E2m1 ? look_up(kE2m1, low) : low;
    const Words high = load<Words>(words + (4 + step / kStepsInWord) * kLanes);
    const int place = step % kStepsInWord * kHigh;
    return low | ((place < 4 ? high << (4 - place) : high >> (place - 4)) &
                  (((1 << kHigh) - 1) << 4) * kEachByte);
  }

  // The reverse, for one lane.
  static INLINE void pack(const std::uint8_t* codes, std::uint32_t* words) {
    std::uint32_t packed[Bits] = {};
    UNROLLED for (int step = 0; step < kChunkSteps; ++step) {
      const auto four = load<std::uint32_t>(codes + 4 * step);
      if constexpr (Bits == 8) {
        packed[step] = four;
      } else {
        packed[step / 2] |= (four & 0xf * kEachByte) << step % 2 * 4;
      }
      if constexpr (Bits == 5 || Bits == 6) {
        packed[4 + step / kStepsInWord] |= (four >> 4 & ((1 << kHigh) - 1) * kEachByte)
                                           << step % kStepsInWord * kHigh;
      }
    }
    UNROLLED for (int i = 0; i < Bits; ++i) words[i * kLanes] = packed[i];
  }
};

template <class Visit>
void with_codes(const IntegerMatrix& matrix, Visit visit) {
  if (matrix.e2m1) return visit(Codes<4, true>{});
  if (matrix.bits == 4) return visit(Codes<4>{});
  if (matrix.bits == 5) return visit(Codes<5>{});
  if (matrix.bits == 6) return visit(Codes<6>{});
  visit(Codes<8>{});
}

// One of a matrix's weights.
struct IntegerPanels {
  IntegerMatrix matrix;
  Index index;
  Index count = ceil_div(matrix.outputs, kPanelWidth);
  Index chunks = matrix.columns / kChunk;
  Index chunk_words = matrix.bits * kPanelWidth;
  Index blocks = ceil_div(matrix.columns, matrix.block);
  Index superblocks = matrix.superblock ? ceil_div(matrix.columns, matrix.superblock) : 0;
  Index scale_bytes =
      blocks * matrix.planes * kPanelWidth *
      (matrix.scale_dtype == Dtype::kInt8 ? 1 : matrix.scale_dtype == Dtype::kFloat16 ? 2 : 4);

  std::uint32_t* codes_of(Index panel) const {
    return matrix.codes + (index * count + panel) * chunks * chunk_words;
  }

  const char* scales_of(Index panel) const {
    return static_cast<const char*>(matrix.scales) + (index * count + panel) * scale_bytes;
  }

  const std::int32_t* sources() const {
    return matrix.sources ? matrix.sources + index * matrix.columns : nullptr;
  }

  // A panel's scales as float32 [columns / Span, planes, kPanelWidth].
  template <int Span>
  void widen_scales(Index panel, float* out) const {
    if (matrix.scale_dtype == Dtype::kFloat16) {
      widen_scales<Span, Halves>(panel, out, [](Halves v) { return widen_float16(v); });
    } else if (matrix.scale_dtype == Dtype::kInt8) {
      widen_scales<Span, Bytes>(panel, out, [](Bytes v) {
        return __builtin_convertvector(__builtin_convertvector(v, Mask), Floats);
      });
    } else {
      widen_scales<Span, Floats>(panel, out, [](Floats v) { return v; });
    }
  }

  template <int Span, class Stored, class Widen>
  INLINE void widen_scales(Index panel, float* out, Widen widen) const {
    const Index vectors = matrix.planes * kTileVectors, columns = matrix.columns;
    const Index block = matrix.block, superblock = matrix.superblock;
    const char* scales = scales_of(panel);
    if (block == Span && !superblock) {  // Most files are so, and one token waits for this.
      IN_FOURS for (Index i = 0; i < blocks * vectors; ++i) {
        store(out + i * kLanes, widen(load<Stored>(scales + i * sizeof(Stored))));
      }
      return;
    }
    const float* factors =
        matrix.superscales + (index * count + panel) * superblocks * vectors * kLanes;
    for (Index column = 0, block_end = block, super_end = superblock; column < columns;) {
      for (Index v = 0; v < vectors; ++v, out += kLanes) {
        const Floats scale = widen(load<Stored>(scales + v * sizeof(Stored)));
        store(out, superblock ? scale * load(factors + v * kLanes) : scale);
      }
      column += Span;
      if (column == block_end) block_end += block, scales += vectors * sizeof(Stored);
      if (column == super_end) super_end += superblock, factors += vectors * kLanes;
    }
  }

  // A panel's weights as float32 [columns, kPanelWidth], until the thread's next call.
  template <class Codes>
  float* dequantize(Index panel) const {
    constexpr int kSpan = 16;
    static thread_local Scratch scratch;
    const Index planes = matrix.planes, size = matrix.columns * kPanelWidth;
    float *const out = scratch.reserve(size + size / kSpan * planes), *const scales = out + size;
    widen_scales<kSpan>(panel, scales);
    const std::uint32_t* words = codes_of(panel);
    for (Index first = 0; first < matrix.columns; first += kChunk) {
      for (int v = 0; v < kTileVectors; ++v, words += Codes::kBits * kLanes) {
        UNROLLED for (int step = 0; step < kChunkSteps; ++step) {
          const Index column = first + 4 * step;
          const float* scale = scales + column / kSpan * planes * kPanelWidth + v * kLanes;
          const Words four = Codes::unpack(words, step);
          UNROLLED for (int i = 0; i < 4; ++i) {
            const Floats code = __builtin_convertvector((Mask)(four >> 8 * i & 0xff), Floats);
            store(out + (column + i) * kPanelWidth + v * kLanes,
                  planes == 1 ? load(scale) * (code - float{Codes::kZero})
                              : load(scale) * code + load(scale + kPanelWidth));
          }
        }
      }
    }
    return out;
  }
};

inline void fill_integers(IntegerMatrix matrix, Index index, Index first_output,
                          Table<std::uint8_t> rows) {
  const IntegerPanels weight{matrix, index};
  with_codes(matrix, [&](auto codes) {
    parallel_rows(rows.count, rows.width / 8, [&](Index row) {
      const Index output = first_output + row, lane = output % kPanelWidth;
      std::uint32_t* words = weight.codes_of(output / kPanelWidth) +
                             lane / kLanes * matrix.bits * kLanes + lane % kLanes;
      for (Index chunk = 0; chunk < weight.chunks; ++chunk) {
        codes.pack(rows[row] + chunk * kChunk, words + chunk * weight.chunk_words);
      }
    });
  });
}

inline void embed_integers(Array<std::int32_t> ids, IntegerMatrix table, Index first_id, Rows out,
                           float scale) {
  const IntegerPanels weight{table, 0};
  with_codes(table, [&](auto codes) {
    parallel_for(out.count, [&](Index token) {
      const Index output = ids[token] - first_id;
      if (output < 0 || output >= table.outputs) return (void)std::fill_n(out[token], out.width, 0);
      const float* panel = weight.dequantize<decltype(codes)>(output / kPanelWidth);
      for (Index i = 0; i < out.width; ++i) {
        out[token][i] = scale * panel[i * kPanelWidth + output % kPanelWidth];
      }
    });
  });
}

}  // namespace
}  // namespace shardline
