// The three products of a tile with panels. Every sparse operator, forward and backward, is built from them.
//
// Each measures its tile's density and then either visits only the active entries or multiplies densely. The choice
// depends on the data alone, so a resumed run repeats it.
#pragma once

#include "dragon_ms/ops/backends/cpu/sparse/panel.h"

namespace dragon {

// neurons[n] += the sum over t of tile[n][t] tokens[t]
void gather(const Tile& tile, const Panel& tokens, const Panel& neurons);

// tokens[t] += the sum over n of tile[n][t] neurons[n]
void scatter(const Tile& tile, const Panel& neurons, const Panel& tokens);

// tile[n][t] = neurons[n] . tokens[t] wherever `masks` is set. The other values are unspecified.
void sample(const Mask* masks, const Panel& neurons, const Panel& tokens, Tile& tile);

// tile[n][t] = neurons[n] . tokens[t] everywhere, for tokens that are transposed to [D, kSide].
void project(const Panel& neurons, const float* transposed_tokens, Tile& tile);

}  // namespace dragon
