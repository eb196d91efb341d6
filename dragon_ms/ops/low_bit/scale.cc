#include <cmath>
#include <numeric>

#include "dragon_ms/native/threads.h"

namespace dragon {

// This part's share of the whole weight's mean magnitude. It is summed in double precision, as an export's is.
DRAGON_OPERATOR(mean_magnitude) {
  constexpr Index kGrain = 1 << 16, kSums = 16;
  Dim rows, columns;
  const float* weight = call.take_rows("weight", rows, columns);
  const int32_t* whole = call.take<int32_t>("whole_shape", {3});
  float* mean = call.take("mean", {1, 1, 1});

  Scratch scratch;
  const Index count = rows * columns, pieces = ceil_div(count, kGrain);
  double* totals = scratch.take<double>(pieces);
  parallel_ranges(count, kGrain, [&](Index begin, Index end) {
    double sums[kSums] = {};
    Index i = begin;
    for (; i + kSums <= end; i += kSums) {
      for (Index k = 0; k < kSums; ++k) sums[k] += std::abs(weight[i + k]);
    }
    for (; i < end; ++i) sums[0] += std::abs(weight[i]);
    totals[begin / kGrain] = std::accumulate(sums, sums + kSums, 0.0);
  });
  *mean = std::accumulate(totals, totals + pieces, 0.0) / (double(whole[0]) * whole[1] * whole[2]);
}

}  // namespace dragon
