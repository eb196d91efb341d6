// Decoding from float32 weights.
#include "dragon_ms/ops/bdh/decode_step/step.h"

namespace dragon {

DRAGON_OPERATOR(step_layer) {
  LayerStep step(call);
  const auto take = [&](const char* name) {
    return FloatRows(call.take(name, {step.heads, step.neurons, step.width}), step.width);
  };
  FloatRows encoder = take("encoder"), gate = take("encoder_v"), decoder = take("decoder");
  step.run(encoder, gate, decoder);
}

// In place, for the embedded token.
DRAGON_OPERATOR(step_norm) {
  Dim rows, width;
  float* u = call.take("u", {rows, width});
  StepNorm(call, width)(u, rows);
}

DRAGON_OPERATOR(step_logits) {
  Dim rows, width, vocabulary;
  float* u = call.take("u", {rows, width});
  FloatRows head(call.take("head", {vocabulary, width}), width);
  float* logits = call.take("logits", {rows, vocabulary});
  Scratch scratch;
  head.prepare(scratch, u, rows, width);
  parallel_ranges(vocabulary, 1024, [&](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      for (Index b = 0; b < rows; ++b) logits[b * vocabulary + token] = head.dot(token, b);
    }
  });
}

// Gives each neuron's weights a row of their own.
DRAGON_OPERATOR(transpose_matrices) {
  Dim count, rows, columns;
  const float* from = call.take("matrices", {count, rows, columns});
  float* to = call.take("transposed", {count, columns, rows});
  const Index groups = ceil_div(columns, kSide);
  parallel_for(count * groups, [&](Index task) {
    const Index matrix = task / groups * rows * columns, group = task % groups;
    transpose(from + matrix + group * kSide, columns, rows, extent(columns, group), to + matrix + group * kSide * rows,
              rows);
  });
}

}  // namespace dragon
