// How much of a write survives to a later read in one head and row, given decay, document resets and padding.
#pragma once

#include "dragon_ms/native/vector_math.h"
#include "dragon_ms/ops/backends/cpu/sparse/tile.h"

namespace dragon {

// A moment is its clock, the real tokens before it, and its document, the resets up to it. Two moments are linked by
// decay ^ (their clocks' difference) if their documents agree, and not at all otherwise.
class Links {
 public:
  // `documents` runs to the end of the row's last block.
  Links(const int32_t* documents, Index real_tokens, float log_decay)
      : documents_(documents), real_(real_tokens), log_decay_(log_decay) {}

  static void count_documents(const int32_t* resets, Index real_tokens, Index padded_length, int32_t* documents) {
    for (Index t = 0, count = 0; t < padded_length; ++t) documents[t] = count += t < real_tokens && resets[t];
  }

  // Borders are the moments before a chunk's first token, and after the last chunk.
  float between_borders(Index early, Index late) const { return link(border(early), border(late))[0]; }

  void reads(Index early_border, Index block, float* factors) const {
    for (int t = 0; t < kSide; t += kLanes) store(factors + t, link(border(early_border), tokens(block * kSide + t)));
  }

  void writes(Index block, Index late_border, float* factors) const {
    for (int t = 0; t < kSide; t += kLanes) {
      const Moments early = tokens(block * kSide + t);
      store(factors + t, early.clock < int32_t(real_) ? link(early, border(late_border)) : Vec{});
    }
  }

  // Weighs scores [writing token of `early_block`][reading token of `late_block`].
  void weigh(Index early_block, Index late_block, float* scores) const {
    for (int s = 0; s < kSide; ++s) {
      const int32_t writer = early_block * kSide + s;
      const Moments early{writer + IntVec{}, documents_[writer] + IntVec{}};
      for (int t = 0; t < kSide; t += kLanes) {
        const Moments late = tokens(late_block * kSide + t);
        const Vec factor = early.clock < late.clock ? link(early, late) : Vec{};  // a padding token is never earlier
        store(scores + s * kSide + t, factor == 0 ? Vec{} : factor * load(scores + s * kSide + t));
      }
    }
  }

 private:
  struct Moments {
    IntVec clock, document;
  };

  DRAGON_INLINE Moments tokens(Index first) const {
    const IntVec index = int32_t(first) + lane_indices(), stop = int32_t(real_) + IntVec{};
    return {index < stop ? index : stop, load(documents_ + first)};
  }

  Moments border(Index token) const {
    return {int32_t(std::min(token, real_)) + IntVec{}, (token ? documents_[token - 1] : 0) + IntVec{}};
  }

  DRAGON_INLINE Vec link(const Moments& early, const Moments& late) const {
    const Vec decay = log_decay_ == 0 ? splat(1) : exp(log_decay_ * to_float(late.clock - early.clock));
    return early.document == late.document ? decay : Vec{};
  }

  const int32_t* documents_;
  Index real_;
  float log_decay_;
};

}  // namespace dragon
