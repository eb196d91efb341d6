// The sequential loops that build Megatron's indices. native_loops.py holds their Python twins.

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#define DRAGON_DATA_EXPORT extern "C" __attribute__((visibility("default")))

// The permutation of NumPy's RandomState.shuffle, from the same generator. Swap partners are drawn a block ahead,
// so that their cache misses overlap.
DRAGON_DATA_EXPORT void dragon_data_shuffle(uint32_t* values, uint32_t count, uint32_t (*next)(void*),
                                            void* generator) {
  constexpr int kBlock = 64;
  uint32_t partners[kBlock];
  for (uint32_t last = count ? count - 1 : 0; last > 0;) {
    const uint32_t swaps = std::min<uint32_t>(kBlock, last);
    for (uint32_t drawn = 0; drawn < swaps;) {
      const uint32_t bound = last - drawn;
      const uint32_t partner = next(generator) & (~0u >> __builtin_clz(bound));
      partners[drawn] = partner;
      __builtin_prefetch(values + std::min(partner, bound), 1);
      drawn += partner <= bound;  // a draw past the bound is overwritten by the next
    }
    for (uint32_t i = 0; i < swaps; ++i, --last) std::swap(values[last], values[partners[i]]);
  }
}

// Gives each sample to the corpus that lags furthest behind its share and has not reached its limit.
DRAGON_DATA_EXPORT void dragon_data_blend(const double* shares, const int64_t* limits, int64_t corpora, int64_t samples,
                                          int16_t* corpus_of_sample, int64_t* sample_in_corpus) {
  std::vector<int64_t> taken(corpora, 0);
  for (int64_t sample = 0; sample < samples; ++sample) {
    const double progress = static_cast<double>(std::max<int64_t>(sample, 1));
    double largest_lag = std::numeric_limits<double>::lowest();
    int64_t chosen = 0;
    for (int64_t corpus = 0; corpus < corpora; ++corpus) {
      const volatile double due = shares[corpus] * progress;  // a fused multiply-add would break ties differently
      const double lag = due - static_cast<double>(taken[corpus]);
      if (lag > largest_lag && taken[corpus] < limits[corpus]) {
        largest_lag = lag;
        chosen = corpus;
      }
    }
    corpus_of_sample[sample] = static_cast<int16_t>(chosen);
    sample_in_corpus[sample] = taken[chosen]++;
  }
}
