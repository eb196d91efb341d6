// Mamba-3's rotation. Angles are held in turns and wrapped at every token, so they stay accurate over any length.
#include <cmath>

#include "dragon_ms/ops/core/sequence.h"

namespace dragon {
namespace {

constexpr double kRadiansPerTurn = 6.283185307179586;

struct Arguments {
  Dim batch, time, heads, size, angles;
  const float *q, *k, *advance, *angle;
  TokenFlags flags;

  explicit Arguments(Call& call) {
    q = take_keys(call, "q"), k = take_keys(call, "k"), advance = take_advances(call, "advance");
    flags = TokenFlags(call, batch, time);
    angle = take_angles(call, "angle");
    require(2 * angles <= size, "each angle needs a pair of coordinates");
  }

  float* take_keys(Call& call, const char* name) { return call.take(name, {batch, time, heads, size}); }
  float* take_advances(Call& call, const char* name) { return call.take(name, {batch, time, heads, angles}); }
  float* take_angles(Call& call, const char* name) { return call.take(name, {batch, heads, angles}); }
};

// One head's angles along one row of the batch.
class Dial {
 public:
  Dial(const Arguments& in, Index task)
      : in_(in),
        row_(task / in.heads),
        head_(task % in.heads),
        turns_(scratch_.take<double>(in.angles)),
        cos_(scratch_.zeros(round_up(in.angles, kLanes))),
        sin_(scratch_.take(round_up(in.angles, kLanes))) {
    for (Index i = 0; i < in.angles; ++i) turns_[i] = in.angle[task * in.angles + i] / kRadiansPerTurn;
  }

  Index place(Index t) const { return (row_ * in_.time + t) * in_.heads + head_; }
  bool is_real(Index t) const { return t < in_.flags.length(row_); }
  bool resets(Index t) const { return is_real(t) && in_.flags.resets(row_, t); }
  float radians(Index i) const { return turns_[i] * kRadiansPerTurn; }

  void advance(Index t) {
    const float* advance = in_.advance + place(t) * in_.angles;
    const bool real = is_real(t), cleared = resets(t);
    for (Index i = 0; i < in_.angles; ++i) {
      const double turns = (cleared ? 0 : turns_[i]) + (real ? advance[i] * (1 / kRadiansPerTurn) : 0);
      cos_[i] = turns_[i] = turns - std::floor(turns);
    }
    for (Index i = 0; i < in_.angles; i += kLanes) {
      const Rotation turned = rotation(load(cos_ + i));
      store(cos_ + i, turned.cos), store(sin_ + i, turned.sin);
    }
  }

  // `direction` is 1 or -1.
  void rotate(const float* vectors, Index t, float direction, float* rotated) const {
    const float* from = vectors + place(t) * in_.size;
    float* to = rotated + place(t) * in_.size;
    for (Index i = 0; i < in_.angles; ++i) {
      const float even = from[2 * i], odd = from[2 * i + 1], sin = direction * sin_[i];
      to[2 * i] = even * cos_[i] - odd * sin, to[2 * i + 1] = odd * cos_[i] + even * sin;
    }
    std::copy(from + 2 * in_.angles, from + in_.size, to + 2 * in_.angles);
  }

 private:
  Scratch scratch_;
  const Arguments& in_;
  const Index row_, head_;
  double* const turns_;
  float *const cos_, *const sin_;
};

}  // namespace

DRAGON_OPERATOR(running_rotation) {
  Arguments in(call);
  float* q = in.take_keys(call, "rotated q");
  float* k = in.take_keys(call, "rotated k");
  float* final_angle = in.take_angles(call, "final angle");
  parallel_for(in.batch * in.heads, [&](Index task) {
    Dial dial(in, task);
    for (Index t = 0; t < in.time; ++t) dial.advance(t), dial.rotate(in.q, t, 1, q), dial.rotate(in.k, t, 1, k);
    for (Index i = 0; i < in.angles; ++i) final_angle[task * in.angles + i] = dial.radians(i);
  });
}

DRAGON_OPERATOR(running_rotation_gradient) {
  Arguments in(call);
  const float* d_rotated_q = in.take_keys(call, "d_rotated_q");
  const float* d_rotated_k = in.take_keys(call, "d_rotated_k");
  const float* d_final = in.take_angles(call, "d_final");
  float* d_q = in.take_keys(call, "d_q");
  float* d_k = in.take_keys(call, "d_k");
  float* d_advance = in.take_advances(call, "d_advance");
  float* d_angle = in.take_angles(call, "d_angle");
  parallel_for(in.batch * in.heads, [&](Index task) {
    Dial dial(in, task);
    // d_advance first holds the torque on each token's own angle, and then the sum of that over the later tokens.
    for (Index t = 0; t < in.time; ++t) {
      dial.advance(t), dial.rotate(d_rotated_q, t, -1, d_q), dial.rotate(d_rotated_k, t, -1, d_k);
      for (Index i = 0, even = dial.place(t) * in.size, odd = even + 1; i < in.angles; ++i, even += 2, odd += 2) {
        d_advance[dial.place(t) * in.angles + i] =
            in.q[even] * d_q[odd] - in.q[odd] * d_q[even] + in.k[even] * d_k[odd] - in.k[odd] * d_k[even];
      }
    }
    Scratch scratch;
    float* later = scratch.take(in.angles);
    std::copy_n(d_final + task * in.angles, in.angles, later);
    for (Index t = in.time - 1; t >= 0; --t) {
      float* own = d_advance + dial.place(t) * in.angles;
      const bool real = dial.is_real(t), cleared = dial.resets(t);
      for (Index i = 0; i < in.angles; ++i) {
        const float sum = later[i] + own[i];
        own[i] = real ? sum : 0, later[i] = cleared ? 0 : sum;
      }
    }
    std::copy_n(later, in.angles, d_angle + task * in.angles);
  });
}

}  // namespace dragon
