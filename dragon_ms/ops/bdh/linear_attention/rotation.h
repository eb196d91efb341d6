// From tiles of x to tiles of q, and back for the gradient. Angles are computed as they are needed, never stored.
#pragma once

#include <cmath>

#include "dragon_ms/native/vector_math.h"
#include "dragon_ms/ops/backends/cpu/sparse/tile.h"

namespace dragon {

enum RotationKind { kNoRotation, kRope, kPope };  // as in __init__.py

inline RotationKind take_rotation(Call& call, Index neurons) {
  const int32_t kind = *call.take<int32_t>("rotation", {1});
  require(neurons > 0, "there must be at least one neuron");
  require(kind >= kNoRotation && kind <= kPope, "rotation must be 0 (none), 1 (rope) or 2 (pope)");
  require(kind != kRope || neurons % 2 == 0, "rope needs an even number of neurons");
  return RotationKind(kind);
}

// A frequency in 32-bit fixed point and a remainder. The integer product wraps at whole turns, so the phase is as
// accurate at position 2^31 as at position 1.
class Frequency {
 public:
  explicit Frequency(float turns_per_token) {
    const double scaled = turns_per_token * 0x1p32;
    const int64_t whole = std::abs(scaled) < 0x1p62 ? int64_t(scaled) : 0;
    fixed_ = uint32_t(whole), rest_ = (scaled - whole) * 0x1p-32;
  }

  DRAGON_INLINE Rotation at(IntVec positions) const {
    return rotation(to_float(IntVec(UintVec(positions) * fixed_)) * 0x1p-32f + to_float(positions) * rest_);
  }

 private:
  uint32_t fixed_;
  float rest_;
};

// One group of neurons over one block of tokens. Under pope its q takes two tiles, and otherwise one.
class Rotator {
 public:
  Rotator(RotationKind kind, const float* frequencies, Index neurons, const int32_t* positions, Index tokens)
      : kind_(kind), frequencies_(frequencies), neurons_(neurons), real_tokens_(first_bits(tokens)) {
    std::copy_n(positions, tokens, positions_);
    for (Index t = 1; t < tokens; ++t) consecutive_ &= positions[t] - int64_t{positions[0]} == t;
    if (!consecutive_ || kind == kNoRotation) return;
    for (Index n = 0; n < neurons; n += kLanes) {
      const Rotation step = rotation(load_first(frequencies + n, neurons - n) * kLanes);
      store(step_cos_ + n, step.cos), store(step_sin_ + n, step.sin);
    }
  }

  static int tiles_per_group(RotationKind kind) { return kind == kPope ? 2 : 1; }

  // Except under pope this works in place: `x` must be `q` itself.
  void forward(const Tile& x, Tile* q) const {
    if (kind_ == kRope) {
      for_each_pair(x.masks, [&](int n, int t, Rotation turn) {
        const Vec even = load(x.values[n] + t), odd = load(x.values[n + 1] + t);
        store(q->values[n] + t, even * turn.cos - odd * turn.sin);
        store(q->values[n + 1] + t, odd * turn.cos + even * turn.sin);
      });
      for (int n = 0; n < kSide; n += 2) q->masks[n] = q->masks[n + 1] = x.masks[n] | x.masks[n + 1];
    } else if (kind_ == kPope) {
      if (neurons_ < kSide) q[0] = q[1] = Tile{};
      for_each_neuron([&](int n, int t, Rotation turn) {
        const Vec size = keep(softplus(load(x.values[n] + t)), bits_at(real_tokens_, t));
        Tile& tile = q[2 * n / kSide];
        const int row = 2 * n % kSide;
        store(tile.values[row] + t, size * turn.cos), store(tile.values[row + 1] + t, size * turn.sin);
        tile.masks[row] = tile.masks[row + 1] = real_tokens_;
      });
    }
  }

  // Leaves the gradient of x in the first tile of `d_q`, correct wherever x is active. Only pope reads x's values.
  void backward(const Tile& x, Tile* d_q) const {
    if (kind_ == kRope) {
      for_each_pair(x.masks, [&](int n, int t, Rotation turn) {
        const Vec even = load(d_q->values[n] + t), odd = load(d_q->values[n + 1] + t);
        store(d_q->values[n] + t, even * turn.cos + odd * turn.sin);
        store(d_q->values[n + 1] + t, odd * turn.cos - even * turn.sin);
      });
    } else if (kind_ == kPope) {
      for_each_neuron([&](int n, int t, Rotation turn) {  // row n is overwritten only after its own turn as an input
        const Tile& tile = d_q[2 * n / kSide];
        const int row = 2 * n % kSide;
        const Vec d_size = load(tile.values[row] + t) * turn.cos + load(tile.values[row + 1] + t) * turn.sin;
        store(d_q->values[n] + t, d_size * sigmoid(load(x.values[n] + t)));
      });
    }
  }

 private:
  template <class Visit>
  DRAGON_INLINE void for_each_token(int n, Visit visit) const {
    const Frequency frequency(frequencies_[n]);
    if (!consecutive_) {
      for (int t = 0; t < kSide; t += kLanes) visit(n, t, frequency.at(load(positions_ + t)));
      return;
    }
    Rotation turn = frequency.at(load(positions_));  // turning it on costs a fifth of computing it anew
    const float cos = step_cos_[n], sin = step_sin_[n];
    DRAGON_UNROLL for (int t = 0; t < kSide; t += kLanes) {
      visit(n, t, turn);
      turn = {turn.cos * cos - turn.sin * sin, turn.sin * cos + turn.cos * sin};
    }
  }

  template <class Visit>
  DRAGON_INLINE void for_each_neuron(Visit visit) const {
    for (int n = 0; n < neurons_; ++n) for_each_token(n, visit);
  }

  template <class Visit>
  DRAGON_INLINE void for_each_pair(const Mask* masks, Visit visit) const {
    for (int n = 0; n < neurons_; n += 2) {
      if (masks[n] | masks[n + 1]) for_each_token(n, visit);
    }
  }

  RotationKind kind_;
  const float* frequencies_;
  Index neurons_;
  Mask real_tokens_;
  int32_t positions_[kSide] = {};
  bool consecutive_ = true;
  float step_cos_[kSide], step_sin_[kSide];  // each neuron's rotation over a vector of tokens
};

}  // namespace dragon
