// What surrounds a grouped matmul: choosing experts, sorting slots by choice, mixing the results.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "exponential.h"
#include "indices.h"
#include "pool.h"
#include "scratch.h"

namespace shardline {
namespace {

// NaN ranks highest, as in torch.
INLINE bool outranks(float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); }

// An insertion sort that keeps only the first k.
void find_best(const float* logits, Index experts, std::int32_t* best, Index k) {
  for (Index expert = 0; expert < experts; ++expert) {
    Index place = std::min(expert, k);
    for (; place > 0 && outranks(logits[expert], logits[best[place - 1]]); --place) {
      if (place < k) best[place] = best[place - 1];
    }
    if (place < k) best[place] = expert;
  }
}

float sum_of_exponentials(const float* logits, Index count, float peak) {
  Floats sums{};
  for_lanes(count,
            [&](Lanes lanes) { sums += exp_nonpositive(lanes.read(logits, -kInfinity) - peak); });
  return sum_of_lanes(sums);
}

void topk_softmax(Rows logits, bool normalize, Array<std::int32_t> choices, Rows topk_weights) {
  const Index k = topk_weights.width;
  if (k == 0) return;
  parallel_rows(logits.count, logits.width * k, [&](Index token) {
    std::int32_t* best = &choices[token * k];
    float* chosen = topk_weights[token];
    find_best(logits[token], logits.width, best, k);
    for (Index i = 0; i < k; ++i) chosen[i] = logits[token][best[i]];
    const float peak = chosen[0];
    const float total = normalize ? sum_of_exponentials(chosen, k, peak)
                                  : sum_of_exponentials(logits[token], logits.width, peak);
    for_lanes(k, [&](Lanes lanes) {
      lanes.write(chosen, exp_nonpositive(lanes.read(chosen, peak) - peak) / total);
    });
  });
}

// Ranks the experts of all but the best groups last.
void drop_groups(float* ranks, Index experts, const Routing& routing) {
  static thread_local Scratch score_room, order_room;
  float* const scores = score_room.reserve(routing.groups);
  auto* const order = order_room.reserve<std::int32_t>(routing.groups);
  const Index size = experts / routing.groups;
  for (Index i = 0; i < routing.groups; ++i) {
    std::int32_t pair[2];
    find_best(ranks + i * size, size, pair, 2);
    scores[i] = ranks[i * size + pair[0]] + ranks[i * size + pair[1]];
  }
  find_best(scores, routing.groups, order, routing.groups);
  for (Index i = routing.kept; i < routing.groups; ++i) {
    std::fill_n(ranks + order[i] * size, size, -kInfinity);
  }
}

void topk_sigmoid(Rows logits, Routing routing, float scale, Array<std::int32_t> choices,
                  Rows topk_weights) {
  const Index k = topk_weights.width, experts = logits.width;
  parallel_rows(logits.count, experts * k, [&](Index token) {
    static thread_local Scratch scratch;
    float *const ranks = scratch.reserve(experts), *const chosen = topk_weights[token];
    for_lanes(experts, [&](Lanes lanes) {
      const Floats logit = lanes.read(logits[token]);
      lanes.write(ranks, routing.bias ? sigmoid(logit) + lanes.read(routing.bias) : logit);
    });
    if (routing.kept < routing.groups) drop_groups(ranks, experts, routing);
    find_best(ranks, experts, &choices[token * k], k);
    for (Index i = 0; i < k; ++i) chosen[i] = logits[token][choices[token * k + i]];
    for_lanes(k, [&](Lanes lanes) { lanes.write(chosen, sigmoid(lanes.read(chosen))); });
    const float total = routing.normalize ? std::accumulate(chosen, chosen + k, 1e-20f) : 1;
    for (Index i = 0; i < k; ++i) chosen[i] *= scale / total;
  });
}

// A counting sort. Each bound starts at its group's end, and moves back as the group fills.
void group(Array<std::int32_t> choices, Index repeats, Groups groups) {
  const Index count = groups.slots / repeats;
  check_choices(choices, count, groups);
  std::int32_t* const bounds = groups.bounds;
  std::fill_n(bounds, groups.count + 1, 0);
  for (Index i = 0; i < count; ++i) {
    if (choices[i] >= 0) bounds[choices[i]] += repeats;
  }
  std::partial_sum(bounds, bounds + groups.count + 1, bounds);
  for (Index slot = groups.slots - 1; slot >= 0; --slot) {
    if (const Index choice = choices[slot / repeats]; choice >= 0) {
      groups.order[--bounds[choice]] = slot;
    }
  }
}

void combine(Rows x, Rows topk_weights, Rows out) {
  const Index k = topk_weights.width;
  parallel_rows(out.count, out.width * k, [&](Index token) {
    for_lanes(out.width, [&](Lanes lanes) {
      Floats sum{};
      for (Index i = 0; i < k; ++i) {
        sum = multiply_add(broadcast(topk_weights[token][i]), lanes.read(x[token * k + i]), sum);
      }
      lanes.write(out[token], sum);
    });
  });
}

}  // namespace
}  // namespace shardline
