// Rotary position embeddings. A position's `angles` are its cosines, then its sines.
#pragma once

#include "indices.h"
#include "pool.h"
#include "simd.h"

namespace shardline {
namespace {

INLINE void rotate_halves(const float* x, Index half, const float* angles, float* out) {
  for_lanes(half, [&](Lanes lanes) {
    const Floats cos = lanes.read(angles), sin = lanes.read(angles + half);
    const Floats low = lanes.read(x), high = lanes.read(x + half);
    lanes.write(out, low * cos - high * sin);
    lanes.write(out + half, high * cos + low * sin);
  });
}

INLINE void rotate_neighbours(const float* x, Index half, const float* angles, float* out) {
  for (Index i = 0; i < half; ++i) {
    const float cos = angles[i], sin = angles[half + i], low = x[2 * i], high = x[2 * i + 1];
    out[2 * i] = low * cos - high * sin;
    out[2 * i + 1] = high * cos + low * sin;
  }
}

void rotate_heads(float* heads, Index width, Index head_size, const float* angles) {
  for (float* head = heads; head < heads + width; head += head_size) {
    rotate_halves(head, head_size / 2, angles, head);
  }
}

void rotate(Rows x, HeadParts heads, Table<float> rope, Batch batch, Array<std::int32_t> offsets,
            bool interleaved, Rows out) {
  check_positions(batch, x.count, rope, offsets);
  parallel_rows(x.count, heads.count * x.width, [&](Index token) {
    const float* angles = rope[batch.positions[token] + (offsets ? offsets[batch.rows[token]] : 0)];
    for (Index head = 0; head < heads.count; ++head) {
      const float* source = x[token] + head * heads.source_stride;
      float* target = out[token] + head * heads.target_stride;
      interleaved ? rotate_neighbours(source, x.width / 2, angles, target)
                  : rotate_halves(source, x.width / 2, angles, target);
    }
  });
}

}  // namespace
}  // namespace shardline
