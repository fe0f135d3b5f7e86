// Draws tokens as the reference does, without sorting and with few logarithms.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "exponential.h"
#include "noise.h"
#include "pool.h"

namespace shardline {
namespace {

struct Winner {
  Index token = -1;
  float score = -kInfinity;
};

// One row of logits. Every comparison is written so that NaN fails it.
struct Logits {
  const float* data;
  Index width;

  Winner highest() const {
    Winner best;
    for_lanes(width, [&](Lanes lanes) {
      if (!any(lanes.read(data, -kInfinity) > best.score)) return;
      for (Index i = lanes.first; i < lanes.first + lanes.count; ++i) {
        if (data[i] > best.score) best = {i, data[i]};
      }
    });
    return best;
  }

  // The k highest, the lowest of them last; or all that can win, if those are fewer.
  std::vector<float> top(Index k) const {
    std::vector<float> kept;
    float bar = -kInfinity;
    const auto trim = [&] {
      std::nth_element(kept.begin(), kept.begin() + k - 1, kept.end(), std::greater<>());
      kept.resize(k);
      bar = kept.back();
    };
    for_lanes(width, [&](Lanes lanes) {
      if (!any(lanes.read(data, -kInfinity) > bar)) return;
      for (Index i = lanes.first; i < lanes.first + lanes.count; ++i) {
        if (data[i] > bar) kept.push_back(data[i]);
      }
      if (static_cast<Index>(kept.size()) >= 2 * k) trim();
    });
    if (static_cast<Index>(kept.size()) >= k) trim();
    return kept;
  }

  // The sum of exp((logit - peak) / temperature) over the logits above `bar`.
  double mass_above(float bar, float peak, float temperature) const {
    constexpr Index kBlock = 32 * kLanes;  // few enough terms in a lane for float32
    double mass = 0;
    for (Index first = 0; first < width; first += kBlock) {
      Floats sums{};
      for_lanes(std::min(kBlock, width - first), [&](Lanes lanes) {
        const Floats logits = lanes.read(data + first, -kInfinity);
        if (!any(logits > bar)) return;
        sums += logits > bar ? exp_nonpositive((logits - peak) / temperature) : Floats{};
      });
      mass += sum_of_lanes(sums);
    }
    return mass;
  }

  // The best noisy score among the logits of at least `floor`, of which `favourite` is one.
  Winner race(float floor, Index favourite, float temperature, const Noise noise) const {
    const auto score = [&](Index i) -> float { return data[i] + temperature * noise.at(i); };
    // Starting a hair under the favourite lets an earlier token tie with it, and so win.
    Winner best{favourite, std::nextafter(score(favourite), -kInfinity)};
    for_lanes(width, [&](Lanes lanes) {
      const Floats logits = lanes.read(data, -kInfinity);
      const Mask kept = logits >= floor;
      if (!any(kept)) return;
      const Floats bounds =
          multiply_add(broadcast(temperature), noise.bounds_from(lanes.first), logits);
      const Mask contenders = kept & (bounds > best.score);
      if (__builtin_expect(!any(contenders), true)) return;
      for (Index lane = 0; lane < lanes.count; ++lane) {
        const Index i = lanes.first + lane;
        if (contenders[lane] && score(i) > best.score) best = {i, score(i)};
      }
    });
    return best;
  }
};

// The lowest float32 that min-p keeps.
float min_p_floor(float peak, double temperature, double min_p) {
  if (!(min_p > 0)) return -kInfinity;
  if (min_p >= 1) return peak;
  const double exact = peak + temperature * std::log(min_p);
  const float nearest = exact;
  return nearest < exact ? std::nextafter(nearest, kInfinity) : nearest;
}

Winner draw(const Logits& logits, Index first_id, const Draws& draws, Index row) {
  const float temperature = draws.temperature[row], top_p = draws.top_p[row];
  const Index top_k = draws.top_k[row];
  const Winner favourite = logits.highest();
  const float peak = favourite.score;
  if (!(temperature > 0) || std::isinf(peak)) return favourite;

  float floor = min_p_floor(peak, temperature, draws.min_p[row]);
  std::vector<float> top;
  if (0 < top_k && top_k < logits.width) top = logits.top(top_k);
  if (!top.empty() && static_cast<Index>(top.size()) == top_k) floor = std::max(floor, top.back());

  const Noise noise(draws.seed[row], draws.position[row], first_id);
  Winner winner = logits.race(floor, favourite.token, temperature, noise);
  if (!(top_p < 1)) return winner;

  // The edge of the nucleus is never found. A winner outside it rules out itself and all below, and
  // the race is run again with the same noise: about 1 - ln(top_p) races in all.
  const Logits pool = top.empty() ? logits : Logits{top.data(), static_cast<Index>(top.size())};
  const double nucleus = top_p * pool.mass_above(-kInfinity, peak, temperature);
  for (;;) {
    const float logit = logits.data[winner.token];
    if (logit == peak || pool.mass_above(logit, peak, temperature) < nucleus) return winner;
    winner = logits.race(std::nextafter(logit, kInfinity), favourite.token, temperature, noise);
  }
}

void sample(Rows logits, Index first_id, Draws draws, Array<float> scores,
            Array<std::int32_t> ids) {
  parallel_for(logits.count, [&](Index row) {
    const Winner winner = draw({logits[row], logits.width}, first_id, draws, row);
    scores[row] = winner.score;
    ids[row] = winner.token < 0 ? -1 : first_id + winner.token;
  });
}

}  // namespace
}  // namespace shardline
