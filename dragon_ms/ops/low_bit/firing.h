// relu(Q(vectors) Q(weights) - threshold), packed, with each token's peak. Both x and the gate are made this way: the
// gate's scale depends on every neuron, so its product is dense too.
#pragma once

#include "dragon_ms/ops/low_bit/saved.h"
#include "dragon_ms/ops/low_bit/weights.h"

namespace dragon {

class Firing {
 public:
  LayerSizes sizes;

  // Takes the inputs, and then the outputs that every caller has.
  explicit Firing(Call& call);

  // `fired` gets the output's masks, if it is given.
  void run(const SavedTiles* fired = nullptr) const;

 private:
  template <class Product>
  void run_with(const SavedTiles* fired) const;

  const float *vectors_, *input_peaks_;
  Weights weights_;
  float threshold_;
  Packed output_;
  float* output_peaks_;
  SavedVectors saved_;
};

}  // namespace dragon
