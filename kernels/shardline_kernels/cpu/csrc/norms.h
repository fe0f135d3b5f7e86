// The norms, each fused with the residual addition before it.
#pragma once

#include <cmath>

#include "pool.h"
#include "simd.h"

namespace shardline {
namespace {

void add_into(float* row, const float* update, Index width) {
  for_lanes(width, [&](Lanes lanes) { lanes.write(row, lanes.read(row) + lanes.read(update)); });
}

float mean_of(const float* row, Index width) {
  Floats sums{};
  for_lanes(width, [&](Lanes lanes) { sums += lanes.read(row); });
  return sum_of_lanes(sums) / width;
}

float inverse_deviation(const float* row, Index width, float mean, float eps) {
  Floats squares{};
  for_lanes(width, [&](Lanes lanes) {
    const Floats centred = lanes.read(row, mean) - mean;
    squares = multiply_add(centred, centred, squares);
  });
  return 1 / std::sqrt(sum_of_lanes(squares) / width + eps);
}

void rms_norm(Rows residual, Rows update, Array<float> weight, float eps, Rows out) {
  parallel_rows(out.count, out.width, [&](Index token) {
    float *row = residual[token], *normed = out[token];
    if (update) add_into(row, update[token], out.width);
    const float scale = inverse_deviation(row, out.width, 0, eps);
    for_lanes(out.width, [&](Lanes lanes) {
      lanes.write(normed, lanes.read(row) * scale * lanes.read(weight.data));
    });
  });
}

void layer_norm(Rows residual, Rows update, Array<float> weight, Array<float> bias, float eps,
                Rows out) {
  parallel_rows(out.count, out.width, [&](Index token) {
    float *row = residual[token], *normed = out[token];
    if (update) add_into(row, update[token], out.width);
    const float mean = mean_of(row, out.width);
    const float scale = inverse_deviation(row, out.width, mean, eps);
    for_lanes(out.width, [&](Lanes lanes) {
      const Floats standard = (lanes.read(row) - mean) * scale;
      lanes.write(normed, multiply_add(standard, lanes.read(weight.data), lanes.read(bias.data)));
    });
  });
}

}  // namespace
}  // namespace shardline
