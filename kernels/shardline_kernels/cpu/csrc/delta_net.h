// Gated DeltaNet's two recurrences. Both go a token at a time, in prefill as in decode, so a
// token's bits do not depend on where its chunk began.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "activations.h"
#include "indices.h"
#include "scratch.h"

namespace shardline {
namespace {

// Calls `visit` with each sequence that has tokens, and each of so many heads.
template <class Visit>
void for_sequences_and_heads(const States& states, Index tokens, Index heads, Visit visit) {
  check_states(states, tokens);
  Index count = states.sequences;
  while (count > 0 && states.starts[count - 1] == states.starts[count]) --count;
  parallel_for(count * heads, [&](Index item) {
    const Index sequence = item % count;
    if (states.starts[sequence] < states.starts[sequence + 1]) visit(sequence, item / count);
  });
}

void causal_conv(Rows x, Table<float> weight, States states, Rows out) {
  const Index kept = weight.count - 1, width = x.width / std::max<Index>(states.heads, 1);
  for_sequences_and_heads(states, x.count, states.heads, [&](Index sequence, Index head) {
    static thread_local Scratch scratch;
    const Index start = states.starts[sequence], count = states.starts[sequence + 1] - start;
    const float* source = states.source(sequence, head);
    float* const earlier = scratch.reserve(kept * width);
    source ? std::copy_n(source, kept * width, earlier) : std::fill_n(earlier, kept * width, 0.f);
    const auto input = [&](Index i) {  // counted from the oldest that is kept
      return i < kept ? earlier + i * width : x[start + i - kept] + head * width;
    };
    const auto save = [&](Index tokens, float* state) {  // as it is after so many
      for (Index i = 0; i < kept; ++i) std::copy_n(input(tokens + i), width, state + i * width);
    };
    for (Index token = 0; token < count; ++token) {
      for_lanes(width, [&](Lanes lanes) {
        Floats sum{};
        for (Index tap = 0; tap <= kept; ++tap) {
          const Floats factor = lanes.read(weight[tap] + head * width);
          sum = multiply_add(lanes.read(input(token + tap)), factor, sum);
        }
        lanes.write(out[start + token] + head * width, silu(sum));
      });
      if (float* draft = states.draft(sequence, start + token, head)) save(token + 1, draft);
    }
    save(count, states.target(sequence, head));
  });
}

// A value head's matrix lies in strips of columns: [strips, key_size, 32], of which the last may be
// narrower. Columns do not depend on each other, so a strip takes all of a chunk's tokens while it
// is in the first cache.
struct DeltaRule {
  static constexpr Index kStrip = 32;
  static constexpr int kVectors = kStrip / kLanes;

  struct Token {
    const float *q, *k, *v;
    float *out, *state;  // where it leaves its output, and the value head's matrix
    float kept, strength, q_scale, k_scale, overlap;
  };

  Rows qkv, forget, write;
  Array<float> rate, bias;
  States states;
  Rows out;
  Index sharing = forget.width / states.heads, value_size = out.width / forget.width;
  Index key_size = (qkv.width - out.width) / states.heads / 2;

  void run(Index sequence, Index head) const {
    static thread_local std::vector<Token> tokens;
    const Index size = key_size * value_size, offset = head % sharing * size;
    const float* source = states.source(sequence, head / sharing);
    float* const target = states.target(sequence, head / sharing) + offset;
    source = source ? source + offset : std::fill_n(target, size, 0.f) - size;
    tokens.clear();
    for (Index i = states.starts[sequence]; i < states.starts[sequence + 1]; ++i) {
      // The next token reads the state wherever this one leaves it, so a draft slot needs no copy.
      float* const draft = states.draft(sequence, i, head / sharing);
      tokens.push_back(prepare(i, head, draft ? draft + offset : target));
    }
    for (Index first = 0; first < value_size; first += kStrip) {
      const float* from = source + first * key_size;
      for (const Token& token : tokens) {
        float* const to = token.state + first * key_size;
        first + kStrip <= value_size ? step<true>(token, first, from, to)
                                     : step<false>(token, first, from, to);
        from = to;
      }
    }
  }

  Token prepare(Index token, Index head, float* state) const {
    const float* q = qkv[token] + head / sharing * (qkv.width / states.heads);
    const float *k = q + key_size, *v = k + key_size + head % sharing * value_size;
    const auto dot = [&](const float* a, const float* b) {
      Floats sums{};
      for_lanes(key_size,
                [&](Lanes lanes) { sums = multiply_add(lanes.read(a), lanes.read(b), sums); });
      return fold(sums, 0.f, [](auto x, auto y) { return x + y; });
    };
    const float x = forget[token][head] + bias[head];
    const float decay = std::exp(-rate[head] * (x > 20 ? x : std::log1p(std::exp(x))));
    const float kept = decay < 1e-20f ? 0 : decay;
    const float strength = 1 / (1 + std::exp(-write[token][head]));
    const float q_scale = 1 / std::sqrt((dot(q, q) + 1e-6f) * key_size);
    const float k_scale = 1 / std::sqrt(dot(k, k) + 1e-6f);
    float* const result = out[token] + head * value_size;
    return {q, k, v, result, state, kept, strength, q_scale, k_scale, dot(q, k)};
  }

  // The output is worked out from the old state, so that one pass reads it for both the key and
  // the query.
  template <bool Whole>
  NOINLINE void step(const Token token, Index first, const float* from, float* to) const {
    const Index width = Whole ? kStrip : value_size - first, size = key_size;
    const auto lanes = [&](int v) {
      return Lanes{v * kLanes, Whole ? kLanes : std::clamp<Index>(width - v * kLanes, 0, kLanes)};
    };
    Floats by_key[kVectors] = {}, by_query[kVectors] = {}, change[kVectors];
    for (Index i = 0; i < size; ++i) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats state = lanes(v).read(from + i * width);
        by_key[v] = multiply_add(broadcast(token.k[i]), state, by_key[v]);
        by_query[v] = multiply_add(broadcast(token.q[i]), state, by_query[v]);
      }
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats error = lanes(v).read(token.v + first) - by_key[v] * (token.kept * token.k_scale);
      change[v] = error * (token.strength * token.k_scale);
      const Floats result = by_query[v] * token.kept + change[v] * token.overlap;
      lanes(v).write(token.out + first, result * token.q_scale);
    }
    for (Index i = 0; i < size; ++i) {
      const Floats key = broadcast(token.k[i]);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats faded = lanes(v).read(from + i * width) * token.kept;
        lanes(v).write(to + i * width, multiply_add(key, change[v], faded));
      }
    }
  }
};

void gated_delta_rule(Rows qkv, Rows forget, Rows write, Array<float> rate, Array<float> bias,
                      States states, Rows out) {
  if (out.width == 0) return;
  const DeltaRule rule{qkv, forget, write, rate, bias, states, out};
  for_sequences_and_heads(states, qkv.count, forget.width,
                          [&](Index sequence, Index head) { rule.run(sequence, head); });
}

}  // namespace
}  // namespace shardline
