// AdamW in one pass over memory, in place.
#include <cmath>

#include "dragon_ms/native/threads.h"

namespace dragon {

DRAGON_OPERATOR(adamw) {
  Dim rows, columns;
  float* __restrict weight = call.take_rows("weight", rows, columns);
  float* __restrict mean = call.take_rows("mean", rows, columns);
  float* __restrict square = call.take_rows("square", rows, columns);
  const float* __restrict gradient = call.take_rows("gradient", rows, columns);
  const float* scalars = call.take("scalars", {8});
  const float rate = scalars[0], beta1 = scalars[1], beta2 = scalars[2], eps = scalars[3], decay = scalars[4];
  const float factor = *call.take("done", {1}) = scalars[7];
  if (factor == 0) return;

  const float step = rate / scalars[5], inverse_bias = 1 / scalars[6], kept = 1 - rate * decay;
  parallel_ranges(rows * columns, 1 << 16, [=](Index begin, Index end) {
#pragma omp simd
    for (Index i = begin; i < end; ++i) {
      const float g = gradient[i] * factor;
      mean[i] += (1 - beta1) * (g - mean[i]);
      square[i] += (1 - beta2) * (g * g - square[i]);
      weight[i] = weight[i] * kept - step * mean[i] / (std::sqrt(square[i] * inverse_bias) + eps);
    }
  });
}

}  // namespace dragon
