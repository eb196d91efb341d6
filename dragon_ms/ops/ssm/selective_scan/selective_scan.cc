// The Mamba-1 scan. A task runs a few vectors of channels along one row of the batch. Within a chunk it takes the
// state's columns one at a time, each held in registers. The backward pass keeps the state at chunk borders only.
#include "dragon_ms/ops/core/sequence.h"

namespace dragon {
namespace {

constexpr int kVectors = kRegisters / 8;
constexpr Index kChannels = kVectors * kLanes, kChunk = 16;
constexpr float kForget = -1e4f;  // added to the exponent at a reset
static_assert(kChunk % kLanes == 0);

#define EACH_VECTOR DRAGON_UNROLL for (int i = 0; i < kVectors; ++i)

// One value for each channel of a task.
struct Slab {
  Vec at[kVectors];
};

struct Arguments {
  Dim batch, time, channels, size;
  const float *v, *delta, *b, *c, *rate, *delta_bias, *skip, *state;
  TokenFlags flags;

  explicit Arguments(Call& call) {
    v = take_values(call, "v"), delta = take_values(call, "delta"), b = take_keys(call, "b"), c = take_keys(call, "c");
    rate = call.take("rate", {channels, size});
    delta_bias = call.take("delta_bias", {channels}), skip = call.take("skip", {channels});
    flags = TokenFlags(call, batch, time);
    state = take_state(call, "state");
  }

  float* take_values(Call& call, const char* name) { return call.take(name, {batch, time, channels}); }
  float* take_keys(Call& call, const char* name) { return call.take(name, {batch, time, size}); }
  float* take_state(Call& call, const char* name) { return call.take(name, {batch, channels, size}); }
  Index slabs() const { return ceil_div(channels, kChannels); }
};

// b and c have a part for each slab, and the weights one for each row of the batch.
struct Gradients {
  float *v, *delta, *b, *c, *rate, *delta_bias, *skip, *state;
};

class Scan {
 public:
  Scan(const Arguments& in, Index task)
      : in_(in),
        row_(task / in.slabs()),
        first_(task % in.slabs() * kChannels),
        count_(std::min(kChannels, in.channels - first_)),
        length_(in.flags.length(row_)),
        chunks_(ceil_div(length_, kChunk)),
        state_offset_((row_ * in.channels + first_) * in.size),
        bias_(read(in.delta_bias + first_)),
        skip_(read(in.skip + first_)),
        rate_(read_columns(in.rate + first_ * in.size)),
        state_(read_columns(in.state + state_offset_)) {}

  void forward(float* o, float* final_state) {
    for (Index chunk = 0; chunk < chunks_; ++chunk) {
      prepare(chunk);
      prefetch(chunk + 1, {in_.v, in_.delta, o});
      Slab out[kChunk];
      for (Index t = 0; t < tokens_; ++t) EACH_VECTOR out[t].at[i] = skip_.at[i] * v_[t].at[i];
      for (Index s = 0; s < in_.size; ++s) {
        state_[s] =
            sweep(s, state_[s], [&](Index t, int i, Vec, Vec after) { out[t].at[i] += in_.c[key(t, s)] * after; });
      }
      for (Index t = 0; t < tokens_; ++t) write(o + value(start_ + t), out[t]);
    }
    clear_tokens(o + value(0), in_.channels, length_, in_.time, count_);
    write_columns(final_state + state_offset_, state_);
  }

  void backward(const float* d_o, const float* d_final, const Gradients& d) {
    Slab* borders = scratch_.take<Slab>((chunks_ + 1) * in_.size);
    std::copy_n(state_, in_.size, borders);
    for (Index chunk = 0; chunk + 1 < chunks_; ++chunk) {
      prepare(chunk);
      prefetch(chunk + 1, {in_.v, in_.delta});
      Slab* border = borders + chunk * in_.size;
      for (Index s = 0; s < in_.size; ++s) border[in_.size + s] = sweep(s, border[s], [](Index, int, Vec, Vec) {});
    }

    Slab *d_state = read_columns(d_final + state_offset_), *d_rate = scratch_.zeros<Slab>(in_.size);
    Slab d_bias{}, d_skip{};
    const Index part = first_ / kChannels * in_.batch * in_.time * in_.size;
    for (Index chunk = chunks_ - 1; chunk >= 0; --chunk) {
      prepare(chunk);
      for (Index t = 0; t < tokens_; ++t) d_out_[t] = read(d_o + value(start_ + t)), d_step_[t] = d_drive_[t] = Slab{};
      prefetch(chunk - 1, {in_.v, in_.delta, d_o, d.v, d.delta});
      for (Index s = 0; s < in_.size; ++s) {
        retreat(s, borders[chunk * in_.size + s], d_state[s], d_rate[s], d.b + part, d.c + part);
      }
      for (Index t = 0; t < tokens_; ++t) {
        Slab d_v, d_delta = read(in_.delta + value(start_ + t));
        EACH_VECTOR {
          const Vec d_drive = d_drive_[t].at[i], v = v_[t].at[i];
          d_v.at[i] = d_drive * step_[t].at[i] + skip_.at[i] * d_out_[t].at[i];
          d_delta.at[i] = (d_step_[t].at[i] + d_drive * v) * sigmoid(d_delta.at[i] + bias_.at[i]);
          d_bias.at[i] += d_delta.at[i], d_skip.at[i] += d_out_[t].at[i] * v;
        }
        write(d.v + value(start_ + t), d_v), write(d.delta + value(start_ + t), d_delta);
      }
    }
    for (float* values : {d.v, d.delta}) clear_tokens(values + value(0), in_.channels, length_, in_.time, count_);
    for (float* keys : {d.b, d.c}) {
      clear_tokens(keys + part + row_ * in_.time * in_.size, in_.size, length_, in_.time, in_.size);
    }
    write_columns(d.state + state_offset_, d_state), write_columns(d.rate + state_offset_, d_rate);
    write(d.delta_bias + row_ * in_.channels + first_, d_bias), write(d.skip + row_ * in_.channels + first_, d_skip);
  }

 private:
  Index value(Index token) const { return (row_ * in_.time + token) * in_.channels + first_; }
  Index key(Index t, Index s) const { return (row_ * in_.time + start_ + t) * in_.size + s; }

  Slab read(const float* from) const {
    Slab slab;
    EACH_VECTOR slab.at[i] = load_first(from + i * kLanes, count_ - i * kLanes);
    return slab;
  }
  void write(float* to, const Slab& slab) const {
    EACH_VECTOR store_first(to + i * kLanes, slab.at[i], count_ - i * kLanes);
  }

  // A slab for each column of a [channels, size] matrix.
  Slab* read_columns(const float* from) {
    Slab* columns = scratch_.zeros<Slab>(in_.size);
    transpose(from, in_.size, count_, in_.size, reinterpret_cast<float*>(columns), kChannels);
    return columns;
  }
  void write_columns(float* to, const Slab* columns) const {
    transpose(reinterpret_cast<const float*>(columns), kChannels, in_.size, count_, to, in_.size);
  }

  void prefetch(Index chunk, std::initializer_list<const float*> tensors) const {
    if (chunk < 0 || chunk >= chunks_) return;
    const Index start = chunk * kChunk, tokens = std::min(kChunk, length_ - start);
    for (const float* tensor : tensors) prefetch_tokens(tensor + value(start), in_.channels, tokens, count_);
  }

  void prepare(Index chunk) {
    start_ = chunk * kChunk, tokens_ = std::min(kChunk, length_ - start_);
    for (Index t = 0; t < tokens_; ++t) {
      const Slab delta = read(in_.delta + value(start_ + t));
      v_[t] = read(in_.v + value(start_ + t));
      EACH_VECTOR {
        step_[t].at[i] = softplus(delta.at[i] + bias_.at[i]);
        drive_[t].at[i] = step_[t].at[i] * v_[t].at[i];
      }
      forget_[t] = in_.flags.resets(row_, start_ + t) ? kForget : 0;
    }
  }

  // Runs column s through the prepared chunk, and shows visit(token, vector, decay, state) each new state.
  template <class Visit>
  DRAGON_INLINE Slab sweep(Index s, Slab state, Visit visit) const {
    const Slab rate = rate_[s];
    for (Index t = 0; t < tokens_; ++t) {
      const float b = in_.b[key(t, s)], forget = forget_[t];
      EACH_VECTOR {
        const Vec decay = exp(step_[t].at[i] * rate.at[i] + forget);
        state.at[i] = decay * state.at[i] + b * drive_[t].at[i];
        visit(t, i, decay, state.at[i]);
      }
    }
    return state;
  }

  void retreat(Index s, const Slab& first, Slab& d_last, Slab& d_rate_total, float* d_b, float* d_c) {
    Slab decays[kChunk], states[kChunk + 1];
    states[0] = first;
    sweep(s, first,
          [&](Index t, int i, Vec decay, Vec after) { decays[t].at[i] = decay, states[t + 1].at[i] = after; });
    const Slab rate = rate_[s];
    Slab d_state = d_last, d_rate{};
    Vec d_b_lanes[kChunk], d_c_lanes[kChunk];
    for (Index t = tokens_; t < kChunk; ++t) d_b_lanes[t] = d_c_lanes[t] = Vec{};
    for (Index t = tokens_ - 1; t >= 0; --t) {
      const float b = in_.b[key(t, s)], c = in_.c[key(t, s)];
      Vec d_b_sum{}, d_c_sum{};
      EACH_VECTOR {
        const Vec d_after = d_state.at[i] + c * d_out_[t].at[i];
        d_c_sum += d_out_[t].at[i] * states[t + 1].at[i], d_b_sum += d_after * drive_[t].at[i];
        d_drive_[t].at[i] += b * d_after;
        d_state.at[i] = d_after * decays[t].at[i];
        const Vec d_exponent = d_state.at[i] * states[t].at[i];
        d_step_[t].at[i] += d_exponent * rate.at[i], d_rate.at[i] += d_exponent * step_[t].at[i];
      }
      d_b_lanes[t] = d_b_sum, d_c_lanes[t] = d_c_sum;
    }
    d_last = d_state;
    EACH_VECTOR d_rate_total.at[i] += d_rate.at[i];
    for (Index t = 0; t < tokens_; t += kLanes) {
      const Vec d_bs = sum_each(d_b_lanes + t), d_cs = sum_each(d_c_lanes + t);
      for (Index j = 0; j < std::min<Index>(kLanes, tokens_ - t); ++j) {
        d_b[key(t + j, s)] = d_bs[j], d_c[key(t + j, s)] = d_cs[j];
      }
    }
  }

  Scratch scratch_;
  const Arguments& in_;
  const Index row_, first_, count_, length_, chunks_, state_offset_;
  const Slab bias_, skip_;
  Slab *const rate_, *const state_;

  // The prepared chunk. `drive` is step * v.
  Index start_ = 0, tokens_ = 0;
  Slab v_[kChunk], step_[kChunk], drive_[kChunk], d_out_[kChunk], d_step_[kChunk], d_drive_[kChunk];
  float forget_[kChunk];
};

}  // namespace

DRAGON_OPERATOR(selective_scan) {
  Arguments in(call);
  float* o = in.take_values(call, "o");
  float* final_state = in.take_state(call, "final state");
  parallel_for(in.batch * in.slabs(), [&](Index task) { Scan(in, task).forward(o, final_state); });
}

DRAGON_OPERATOR(selective_scan_gradient) {
  Arguments in(call);
  const float* d_o = in.take_values(call, "d_o");
  const float* d_final = in.take_state(call, "d_final");
  const Gradients d{in.take_values(call, "d_v"),
                    in.take_values(call, "d_delta"),
                    in.take_keys(call, "d_b"),
                    in.take_keys(call, "d_c"),
                    call.take("d_rate", {in.channels, in.size}),
                    call.take("d_delta_bias", {in.channels}),
                    call.take("d_skip", {in.channels}),
                    in.take_state(call, "d_state")};

  Scratch scratch;
  const Index keys = in.batch * in.time * in.size;
  Gradients parts = d;
  parts.b = scratch.take(in.slabs() * keys), parts.c = scratch.take(in.slabs() * keys);
  parts.rate = scratch.take(in.batch * in.channels * in.size);
  parts.delta_bias = scratch.take(in.batch * in.channels), parts.skip = scratch.take(in.batch * in.channels);
  parallel_for(in.batch * in.slabs(), [&](Index task) { Scan(in, task).backward(d_o, d_final, parts); });
  sum_in_order(parts.b, in.slabs(), keys, d.b);
  sum_in_order(parts.c, in.slabs(), keys, d.c);
  sum_in_order(parts.rate, in.batch, in.channels * in.size, d.rate);
  sum_in_order(parts.delta_bias, in.batch, in.channels, d.delta_bias);
  sum_in_order(parts.skip, in.batch, in.channels, d.skip);
}

}  // namespace dragon
