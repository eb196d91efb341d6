// One pass over memory, where MindSpore writes the squares out and then adds them on one thread.
#include <numeric>

#include "dragon_ms/native/simd.h"
#include "dragon_ms/native/threads.h"

namespace dragon {

DRAGON_OPERATOR(sum_of_squares) {
  constexpr Index kGrain = 1 << 13;  // short enough for float32; the pieces are added in float64
  Dim rows, columns;
  const float* values = call.take_rows("values", rows, columns);
  float* sum = call.take("sum", {1});
  Scratch scratch;
  const Index size = rows * columns, pieces = ceil_div(size, kGrain);
  float* sums = scratch.take(pieces);
  parallel_ranges(size, kGrain, [&](Index begin, Index end) {
    sums[begin / kGrain] = dot(values + begin, values + begin, end - begin);
  });
  *sum = std::accumulate(sums, sums + pieces, 0.0);
}

}  // namespace dragon
