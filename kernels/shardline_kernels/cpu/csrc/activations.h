// The activations, each fused with the gated MLP's product, and the cap on logits.
#pragma once

#include "exponential.h"
#include "pool.h"

namespace shardline {
namespace {

INLINE Floats silu(Floats x) { return x * sigmoid(x); }

INLINE Floats gelu(Floats x) { return x * normal_cdf(x); }

// (1 + tanh(u)) / 2 is sigmoid(2u), and u is sqrt(2 / pi) (x + 0.044715 x^3).
INLINE Floats gelu_tanh(Floats x) {
  return x * sigmoid(2 * 0.797884561f * x * (1.f + 0.044715f * x * x));
}

INLINE Floats relu(Floats x) { return x < 0.f ? Floats{} : x; }

INLINE Floats identity(Floats x) { return x; }

template <Floats (*Function)(Floats)>
void activate_with(Rows x, Rows up, Rows out) {
  parallel_rows(out.count, out.width, [&](Index token) {
    const float *gate = x[token], *factor = up ? up[token] : nullptr;
    float* row = out[token];
    for_lanes(out.width, [&](Lanes lanes) {
      const Floats y = Function(lanes.read(gate));
      lanes.write(row, factor ? y * lanes.read(factor) : y);
    });
  });
}

void activate(Activation kind, Rows x, Rows up, Rows out) {
  switch (kind) {
    case Activation::kSilu:
      return activate_with<silu>(x, up, out);
    case Activation::kGelu:
      return activate_with<gelu>(x, up, out);
    case Activation::kGeluTanh:
      return activate_with<gelu_tanh>(x, up, out);
    case Activation::kRelu:
      return activate_with<relu>(x, up, out);
    case Activation::kSigmoid:
      return activate_with<sigmoid>(x, up, out);
    case Activation::kIdentity:
      return activate_with<identity>(x, up, out);
  }
}

void clamped_swiglu(Rows gate, Rows up, float alpha, float limit, Rows out) {
  const auto at_most_limit = [&](Floats x) { return x > limit ? broadcast(limit) : x; };
  parallel_rows(out.count, out.width, [&](Index token) {
    for_lanes(out.width, [&](Lanes lanes) {
      const Floats x = at_most_limit(lanes.read(gate[token]));
      const Floats y = max(at_most_limit(lanes.read(up[token])), broadcast(-limit));
      lanes.write(out[token], x * sigmoid(alpha * x) * (y + 1.f));
    });
  });
}

void soft_cap(Rows x, float cap) {
  parallel_rows(x.count, x.width, [&](Index token) {
    float* row = x[token];
    for_lanes(x.width, [&](Lanes lanes) { lanes.write(row, capped(lanes.read(row), cap)); });
  });
}

}  // namespace
}  // namespace shardline
