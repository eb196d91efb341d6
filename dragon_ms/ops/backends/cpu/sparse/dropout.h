// The rule of `ops/core/dropout.py`, for a tile.
#pragma once

#include "dragon_ms/ops/backends/cpu/sparse/tile.h"

namespace dragon {

constexpr int32_t kKeyModulus = 1 << 15;

// Clears the bits of the entries that dropout removes.
inline void drop(const int32_t* token_keys, Index tokens, const int32_t* neuron_keys, Index neurons, int32_t below,
                 Mask* masks) {
  int32_t low[kSide] = {}, high[kSide] = {};
  for (Index t = 0; t < tokens; ++t) low[t] = token_keys[t] % kKeyModulus, high[t] = token_keys[t] / kKeyModulus;
  for (Index n = 0; n < neurons; ++n) {
    const uint32_t neuron_low = neuron_keys[n] % kKeyModulus, neuron_high = neuron_keys[n] / kKeyModulus;
    Mask kept = 0;
  DRAGON_UNROLL for (int t = 0; t < kSide; t += kLanes) {
      const UintVec number = UintVec(load(low + t)) * neuron_low + UintVec(load(high + t)) * neuron_high;
      kept |= Mask{bits_above(to_float(IntVec(number % kKeyModulus)), splat(below - 0.5f))} << t;
    }
    masks[n] &= kept;
  }
}

}  // namespace dragon
