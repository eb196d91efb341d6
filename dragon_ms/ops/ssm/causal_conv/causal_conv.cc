// The causal convolution and its SiLU. The old window counts as the K tokens before the first.
#include <vector>

#include "dragon_ms/ops/core/sequence.h"

namespace dragon {
namespace {

constexpr Index kTokensPerTask = 128;

struct Arguments {
  Dim batch, time, channels, taps;
  const float *x, *weight, *bias, *state;
  TokenFlags flags;
  bool linear;

  Arguments(Call& call, bool linear) : linear(linear) {
    x = call.take("x", {batch, time, channels});
    weight = call.take("weight", {channels, taps});
    bias = call.take("bias", {channels});
    flags = TokenFlags(call, batch, time);
    state = take_state(call, "state");
    require(time > 0 && taps > 0, "x and the window must not be empty");
  }

  float* take_state(Call& call, const char* name) { return call.take(name, {batch, channels, taps}); }
  Index tasks_per_row() const { return ceil_div(time, kTokensPerTask); }
};

// A run of the output's channels, in a tensor of its own.
struct Part {
  float* data;
  Index first, width;
};

std::vector<Part> take_parts(Call& call, Arguments& in) {
  std::vector<Part> parts;
  for (Index first = 0; first < in.channels; first += parts.back().width) {
    Dim width;
    float* data = call.take("a part of the output", {in.batch, in.time, width});
    require(width > 0 && first + width <= in.channels, "the parts' widths must add up to the channels of x");
    parts.push_back({data, first, width});
  }
  return parts;
}

// The weights and windows with channels last, like x.
class Convolution {
 public:
  Convolution(Scratch& scratch, const Arguments& in)
      : in_(in), weights_(by_tap(scratch, in.weight, 1)), windows_(by_tap(scratch, in.state, in.batch)) {}

  float* by_tap(Scratch& scratch, const float* from, Index count) const {
    const Index size = in_.taps * in_.channels;
    float* to = scratch.take(count * size);
    for (Index i = 0; i < count; ++i)
      transpose(from + i * size, in_.taps, in_.channels, in_.taps, to + i * size, in_.channels);
    return to;
  }

  // Of the input `lag` tokens back.
  const float* weights(Index lag) const { return weights_ + (in_.taps - 1 - lag) * in_.channels; }

  const float* input(Index row, Index t) const {
    return t < 0 ? windows_ + ((row + 1) * in_.taps + t) * in_.channels : in_.x + (row * in_.time + t) * in_.channels;
  }

  // How many inputs token t sees, its own included.
  Index reach(Index row, Index t) const {
    Index count = 1;
    for (; count < in_.taps && (t < 0 || !in_.flags.resets(row, t)); --t) ++count;
    return count;
  }

  // Works out a token's `sums`, and calls body(place in its part, place in sums, channels left, SiLU) for each vector.
  template <class Body>
  DRAGON_INLINE void for_each_sum(const std::vector<Part>& parts, Index row, Index t, float* sums, Body body) const {
    std::copy_n(in_.bias, in_.channels, sums);
    for (Index lag = reach(row, t) - 1; lag >= 0; --lag) add_product(sums, weights(lag), input(row, t - lag));
    for (const Part part : parts) {
      float* data = part.data + (row * in_.time + t) * part.width;
      for (Index i = 0; i < part.width; i += kLanes) {
        const Vec sum = load_first(sums + part.first + i, part.width - i);
        body(data + i, sums + part.first + i, part.width - i, in_.linear ? Silu{sum, splat(1)} : silu(sum));
      }
    }
  }

  void add_product(float* __restrict to, const float* a, const float* b) const {
    for (Index i = 0, count = in_.channels; i < count; ++i) to[i] += a[i] * b[i];
  }

 private:
  const Arguments& in_;
  const float *const weights_, *const windows_;
};

void forward(Call& call, bool linear) {
  Arguments in(call, linear);
  const std::vector<Part> parts = take_parts(call, in);
  float* final_state = in.take_state(call, "final state");
  Scratch shared;
  const Convolution convolution(shared, in);

  parallel_for(in.batch * in.tasks_per_row(), [&](Index task) {
    const Index row = task / in.tasks_per_row(), begin = task % in.tasks_per_row() * kTokensPerTask;
    const Index length = in.flags.length(row), end = std::min<Index>(begin + kTokensPerTask, in.time);
    Scratch scratch;
    float* sums = scratch.take(in.channels);
    for (Index t = begin; t < std::min(end, length); ++t) {
      convolution.for_each_sum(parts, row, t, sums,
                               [](float* o, float*, Index left, Silu y) { store_first(o, y.value, left); });
    }
    for (const Part part : parts) {
      clear_tokens(part.data + row * in.time * part.width, part.width, std::max(begin, length), end, part.width);
    }
    if (begin > 0) return;
    float* window = scratch.zeros(in.taps * in.channels);
    for (Index lag = convolution.reach(row, length - 1) - 1; lag >= 0; --lag) {
      std::copy_n(convolution.input(row, length - 1 - lag), in.channels, window + (in.taps - 1 - lag) * in.channels);
    }
    transpose(window, in.channels, in.taps, in.channels, final_state + row * in.channels * in.taps, in.taps);
  });
}

void backward(Call& call, bool linear) {
  Arguments in(call, linear);
  const std::vector<Part> d_parts = take_parts(call, in);
  const float* d_final = in.take_state(call, "d_final");
  float* d_x = call.take("d_x", {in.batch, in.time, in.channels});
  float* d_weight = call.take("d_weight", {in.channels, in.taps});
  float* d_bias = call.take("d_bias", {in.channels});
  float* d_state = in.take_state(call, "d_state");
  Scratch shared;
  const Convolution convolution(shared, in);
  const Index tasks = in.batch * in.tasks_per_row(), channels = in.channels, taps = in.taps, window = taps * channels;
  const float* d_windows = convolution.by_tap(shared, d_final, in.batch);
  float *d_weights = shared.take(tasks * window), *d_biases = shared.take(tasks * channels);

  // A task owns the gradients of its tokens' inputs. It runs a little past its end, for the later tokens that see them.
  parallel_for(tasks, [&](Index task) {
    const Index row = task / in.tasks_per_row(), begin = task % in.tasks_per_row() * kTokensPerTask;
    const Index length = in.flags.length(row), end = std::min<Index>(begin + kTokensPerTask, in.time);
    Scratch scratch;
    float *d_sums = scratch.take(channels), *d_old_window = scratch.zeros(window), *d_taps = scratch.zeros(window);
    float* own_d_bias = d_biases + task * channels;
    std::fill_n(own_d_bias, channels, 0.f);
    const auto owns = [&](Index t) { return t < end && (t >= begin || begin == 0); };
    const auto d_input = [&](Index t) {
      return t < 0 ? d_old_window + (taps + t) * channels : d_x + (row * in.time + t) * channels;
    };

    clear_tokens(d_input(0), channels, std::max(begin, length), end, channels);
    for (Index t = begin; t < std::min(end + taps - 1, length); ++t) {
      convolution.for_each_sum(d_parts, row, t, d_sums, [](float* d_o, float* d_sum, Index left, Silu y) {
        store_first(d_sum, load_first(d_o, left) * y.slope, left);
      });
      if (t < end) std::fill_n(d_input(t), channels, 0.f), add_scaled(own_d_bias, d_sums, channels);
      for (Index lag = convolution.reach(row, t) - 1; lag >= 0; --lag) {
        if (owns(t - lag)) convolution.add_product(d_input(t - lag), d_sums, convolution.weights(lag));
        if (t < end)
          convolution.add_product(d_taps + (taps - 1 - lag) * channels, d_sums, convolution.input(row, t - lag));
      }
    }
    for (Index lag = convolution.reach(row, length - 1) - 1; lag >= 0; --lag) {
      const Index t = length - 1 - lag;
      if (owns(t)) add_scaled(d_input(t), d_windows + row * window + (taps - 1 - lag) * channels, channels);
    }
    transpose(d_taps, channels, taps, channels, d_weights + task * window, taps);
    if (begin == 0) transpose(d_old_window, channels, taps, channels, d_state + row * window, taps);
  });
  sum_in_order(d_weights, tasks, window, d_weight);
  sum_in_order(d_biases, tasks, channels, d_bias);
}

}  // namespace

DRAGON_OPERATOR(causal_conv) { forward(call, false); }
DRAGON_OPERATOR(causal_conv_gradient) { backward(call, false); }
DRAGON_OPERATOR(linear_causal_conv) { forward(call, true); }
DRAGON_OPERATOR(linear_causal_conv_gradient) { backward(call, true); }

}  // namespace dragon
