// The SiLU gate of the Mamba mixers, with an RMS norm before it, after it, or not at all.
#include <cmath>

#include "dragon_ms/ops/core/sequence.h"

namespace dragon {
namespace {

constexpr Index kTokensPerTask = 64;

enum Norm { kNone, kBefore, kAfter };

struct Arguments {
  Dim tokens, channels;
  const float *o, *z, *weight;
  Norm norm;
  Index group;  // channels
  float eps;

  explicit Arguments(Call& call) {
    o = call.take_rows("o", tokens, channels), z = call.take_rows("z", tokens, channels);
    weight = call.take("weight", {channels});
    const float* options = call.take("options", {3});
    require(options[0] == kNone || options[0] == kBefore || options[0] == kAfter, "the norm must be 0, 1 or 2");
    require(options[1] >= 1 && options[1] <= channels && channels % Index(options[1]) == 0,
            "the groups must divide the channels");
    norm = Norm(int(options[0])), group = channels / Index(options[1]), eps = options[2];
  }

  float inverse_rms(Vec squares) const { return 1 / std::sqrt(sum_lanes(squares) / group + eps); }
};

void gate_group(const Arguments& in, Index at, float* y) {
  const Index count = in.group;
  const float *o = in.o + at, *z = in.z + at, *weight = in.weight + at % in.channels;
  Vec squares{};
  for (Index i = 0; i < count; i += kLanes) {
    const Vec plain = load_first(o + i, count - i), gated = plain * silu(load_first(z + i, count - i)).value;
    squares += in.norm == kBefore ? plain * plain : gated * gated;
    store_first(y + i, gated, count - i);
  }
  if (in.norm == kNone) return;
  const float scale = in.inverse_rms(squares);
  for (Index i = 0; i < count; ++i) y[i] *= scale * weight[i];
}

void gate_group_backward(const Arguments& in, Index at, const float* d_y, Silu* gates, float* d_o, float* d_z,
                         float* d_weight) {
  const Index count = in.group;
  const Norm norm = in.norm;
  const float *o = in.o + at, *z = in.z + at, *weight = in.weight + at % in.channels;
  Vec squares{}, d_scale{};
  for (Index i = 0; i < count; i += kLanes) {
    gates[i / kLanes] = silu(load_first(z + i, count - i));
    if (norm == kNone) continue;
    const Vec plain = load_first(o + i, count - i), gated = plain * gates[i / kLanes].value;
    squares += norm == kBefore ? plain * plain : gated * gated;
    d_scale += load_first(d_y + i, count - i) * gated * load_first(weight + i, count - i);
  }
  // What the norm measured loses `shrink` times itself from its gradient.
  const float scale = in.inverse_rms(squares), shrink = scale * scale * scale * sum_lanes(d_scale) / count;
  for (Index i = 0; i < count; i += kLanes) {
    const Index left = count - i;
    const Silu gate = gates[i / kLanes];
    const Vec plain = load_first(o + i, left), gated = plain * gate.value;
    Vec d_gated = load_first(d_y + i, left);
    if (norm != kNone) {
      store_first(d_weight + i, load_first(d_weight + i, left) + d_gated * gated * scale, left);
      d_gated *= scale * load_first(weight + i, left);
    }
    if (norm == kAfter) d_gated -= shrink * gated;
    store_first(d_o + i, d_gated * gate.value - (norm == kBefore ? shrink * plain : Vec{}), left);
    store_first(d_z + i, d_gated * plain * gate.slope, left);
  }
}

}  // namespace

DRAGON_OPERATOR(gated_norm) {
  Arguments in(call);
  float* y = call.take_rows("y", in.tokens, in.channels);
  parallel_ranges(in.tokens, kTokensPerTask, [&](Index begin, Index end) {
    for (Index at = begin * in.channels; at < end * in.channels; at += in.group) gate_group(in, at, y + at);
  });
}

DRAGON_OPERATOR(gated_norm_gradient) {
  Arguments in(call);
  const float* d_y = call.take_rows("d_y", in.tokens, in.channels);
  float* d_o = call.take_rows("d_o", in.tokens, in.channels);
  float* d_z = call.take_rows("d_z", in.tokens, in.channels);
  float* d_weight = call.take("d_weight", {in.channels});
  Scratch shared;
  const Index tasks = ceil_div(in.tokens, kTokensPerTask);
  float* d_weights = shared.zeros(tasks * in.channels);
  parallel_ranges(in.tokens, kTokensPerTask, [&](Index begin, Index end) {
    Scratch scratch;
    Silu* gates = scratch.take<Silu>(ceil_div(in.group, kLanes));
    float* own_d_weight = d_weights + begin / kTokensPerTask * in.channels;
    for (Index at = begin * in.channels; at < end * in.channels; at += in.group) {
      gate_group_backward(in, at, d_y + at, gates, d_o + at, d_z + at, own_d_weight + at % in.channels);
    }
  });
  sum_in_order(d_weights, tasks, in.channels, d_weight);
}

}  // namespace dragon
