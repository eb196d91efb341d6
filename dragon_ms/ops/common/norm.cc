// Layer norm and RMS norm. The backward pass recomputes the statistics, which costs less than saving them.
#include <cmath>

#include "dragon_ms/native/simd.h"
#include "dragon_ms/native/threads.h"

namespace dragon {
namespace {

constexpr Index kRowsPerTask = 128;

struct Norm {
  Dim rows, width;
  const float *z, *gamma, *beta;
  float eps;
  bool centred;

  explicit Norm(Call& call) {
    z = call.take_rows("z", rows, width);
    gamma = call.take("gamma", {width}), beta = call.take("beta", {width});
    const float* settings = call.take("settings", {2});
    eps = settings[0], centred = settings[1] != 0;
  }

  // Writes one row's standardised values, and returns the factor that scaled them.
  float standardise(Index row, float* __restrict unit) const {
    const Index count = width;
    const float* values = z + row * count;
    const float mean = centred ? sum(values, count) / count : 0;
    for (Index d = 0; d < count; ++d) unit[d] = values[d] - mean;
    const float factor = 1 / std::sqrt(dot(unit, unit, count) / count + eps);
    for (Index d = 0; d < count; ++d) unit[d] *= factor;
    return factor;
  }

  static float sum(const float* values, Index count) {
    Vec total{};
    for (Index d = 0; d < count; d += kLanes) total += load_first(values + d, count - d);
    return sum_lanes(total);
  }
};

}  // namespace

DRAGON_OPERATOR(norm) {
  Norm n(call);
  float* output = call.take_rows("output", n.rows, n.width);
  const Index width = n.width;
  parallel_ranges(n.rows, kRowsPerTask, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      float* __restrict values = output + row * width;
      n.standardise(row, values);
      for (Index d = 0; d < width; ++d) values[d] = values[d] * n.gamma[d] + n.beta[d];
    }
  });
}

DRAGON_OPERATOR(norm_gradient) {
  Norm n(call);
  const float* d_output = call.take_rows("d_output", n.rows, n.width);
  float* d_z = call.take_rows("d_z", n.rows, n.width);
  float *d_gamma = call.take("d_gamma", {n.width}), *d_beta = call.take("d_beta", {n.width});

  Scratch shared;
  const Index width = n.width, tasks = ceil_div(n.rows, kRowsPerTask);
  float* partial_sums = shared.zeros(tasks * 2 * width);
  parallel_ranges(n.rows, kRowsPerTask, [&](Index begin, Index end) {
    Scratch scratch;
    float* __restrict unit = scratch.take(width);
    float* __restrict sums = partial_sums + begin / kRowsPerTask * 2 * width;
    for (Index row = begin; row < end; ++row) {
      const float factor = n.standardise(row, unit), *d_row = d_output + row * width;
      float* __restrict d_unit = d_z + row * width;
      for (Index d = 0; d < width; ++d) {
        d_unit[d] = d_row[d] * n.gamma[d];
        sums[d] += d_row[d] * unit[d], sums[width + d] += d_row[d];
      }
      const float along = dot(d_unit, unit, width) / width, mean = n.centred ? Norm::sum(d_unit, width) / width : 0;
      for (Index d = 0; d < width; ++d) d_unit[d] = (d_unit[d] - mean - unit[d] * along) * factor;
    }
  });
  std::fill_n(d_gamma, width, 0), std::fill_n(d_beta, width, 0);
  for (Index task = 0; task < tasks; ++task) {
    add_scaled(d_gamma, partial_sums + task * 2 * width, width);
    add_scaled(d_beta, partial_sums + (task * 2 + 1) * width, width);
  }
}

}  // namespace dragon
