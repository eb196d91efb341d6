// The recurrence under RWKV8, Mamba-2 and Mamba-3. Each key owns one row of the state, and at each token that it takes
// part in:
//
//   o += read row,  then  row = fade row + write v
//
// A row stays in registers for a whole chunk. That costs little more than the chunked matrix form, is exact at any
// decay, and lets a sparse key skip the tokens on which it does not fire.
#pragma once

#include "dragon_ms/ops/core/sequence.h"

namespace dragon::rows {

constexpr Index kChunk = 32;  // tokens; one bit each
constexpr Index kBlock = 64;  // rows

// A chunk's factors by token and row, or their gradients. Each row is multiplied by `tail` when the chunk ends.
struct alignas(64) Factors {
  float read[kChunk][kBlock], fade[kChunk][kBlock], write[kChunk][kBlock], tail[kBlock];
};

struct alignas(64) Plan {
  Factors factors;
  uint32_t takes_part[kBlock];  // a bit for each token
  Index tokens;
};

// A vector for each token of a chunk.
template <class T>
struct Tokens {
  T* data;
  Index stride;
};

// At most kBlock rows of a state, and their gradients.
class Block {
 public:
  // The rows start at zero. A backward pass gives the number of `chunks` whose first states it will keep.
  Block(Scratch& scratch, Index count, Index width, Index chunks = 0);

  // Runs a chunk, and adds its reads to o unless that is null.
  void advance(const Plan& plan, Tokens<const float> v, Tokens<float> o);

  // Keeps the present state as the first of that chunk.
  void keep(Index chunk);

  // Replays a kept chunk, adds to d_v, and moves d_state from the chunk's end to its start.
  void retreat(Index chunk, const Plan& plan, Tokens<const float> v, Tokens<const float> d_o, Tokens<float> d_v,
               Factors& d_factors);

  const Index count, width, stride;
  float *const state, *const d_state;  // [count, stride]

 private:
  float* const kept_;
};

}  // namespace dragon::rows
