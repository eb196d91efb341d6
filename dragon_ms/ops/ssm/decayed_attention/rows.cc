#include "dragon_ms/ops/ssm/decayed_attention/rows.h"

namespace dragon::rows {
namespace {

constexpr int kWidest = kRegisters / 4;

// Calls body(vectors, first column) for runs of columns that are as wide as the registers allow.
template <int Vectors = kWidest, class Body>
void for_each_slab(Index stride, Body body, Index column = 0) {
  for (; column + Vectors * kLanes <= stride; column += Vectors * kLanes) {
    body(std::integral_constant<int, Vectors>{}, column);
  }
  if constexpr (Vectors > 1) for_each_slab<Vectors / 2>(stride, body, column);
}

// One slab of a chunk's vectors, contiguous and padded with zeros.
template <int Vectors>
struct Tile {
  Vec at[kChunk][Vectors];

  template <class T>
  void fill(Tokens<T> from, Index tokens, Index column, Index width) {
    for (Index t = 0; t < tokens; ++t) {
    DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) {
        const Index first = column + i * kLanes;
        at[t][i] = load_first(from.data + t * from.stride + first, width - first);
      }
    }
  }

  void empty(Tokens<float> to, Index tokens, Index column, Index width) const {
    for (Index t = 0; t < tokens; ++t) {
      DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) {
        const Index first = column + i * kLanes;
        store_first(to.data + t * to.stride + first, at[t][i], width - first);
      }
    }
  }
};

template <bool Reads, int Vectors>
void advance_row(const Plan& plan, Index n, float* values, const Tile<Vectors>& v, Tile<Vectors>& o) {
  Vec row[Vectors];
  DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) row[i] = load(values + i * kLanes);
  for (uint32_t left = plan.takes_part[n]; left; left &= left - 1) {
    const int t = __builtin_ctz(left);
    const float read = plan.factors.read[t][n], fade = plan.factors.fade[t][n], write = plan.factors.write[t][n];
    DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) {
      if constexpr (Reads) o.at[t][i] += read * row[i];
      row[i] = fade * row[i] + write * v.at[t][i];
    }
  }
  DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) store(values + i * kLanes, plan.factors.tail[n] * row[i]);
}

template <int Vectors>
void retreat_row(const Plan& plan, Index n, const float* first, float* gradients, const Tile<Vectors>& v,
                 const Tile<Vectors>& d_o, Tile<Vectors>& d_v, Factors& d_factors) {
  const Factors& factors = plan.factors;
  Vec row[Vectors], seen[kChunk][Vectors];
  int token[kChunk], events = 0;
  DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) row[i] = load(first + i * kLanes);
  for (uint32_t left = plan.takes_part[n]; left; left &= left - 1, ++events) {
    const int t = token[events] = __builtin_ctz(left);
    const float fade = factors.fade[t][n], write = factors.write[t][n];
    DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) {
      seen[events][i] = row[i];
      row[i] = fade * row[i] + write * v.at[t][i];
    }
  }

  // Three dot products for each event and one for the tail. Their lanes are summed together afterwards.
  constexpr Index kMostDots = round_up(3 * kChunk + 1, kLanes);
  Vec dots[kMostDots], d_row[Vectors], d_tail{};
  DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) {
    d_tail += load(gradients + i * kLanes) * row[i];
    d_row[i] = load(gradients + i * kLanes) * factors.tail[n];
  }
  for (int event = events - 1; event >= 0; --event) {
    const int t = token[event];
    const float read = factors.read[t][n], fade = factors.fade[t][n], write = factors.write[t][n];
    Vec d_read{}, d_fade{}, d_write{};
    DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) {
      const Vec before = seen[event][i], d_out = d_o.at[t][i];
      d_read += d_out * before, d_fade += d_row[i] * before, d_write += d_row[i] * v.at[t][i];
      d_v.at[t][i] += write * d_row[i];
      d_row[i] = fade * d_row[i] + read * d_out;
    }
    dots[3 * event] = d_read, dots[3 * event + 1] = d_fade, dots[3 * event + 2] = d_write;
  }
  DRAGON_UNROLL for (int i = 0; i < Vectors; ++i) store(gradients + i * kLanes, d_row[i]);

  alignas(64) float sums[kMostDots];
  dots[3 * events] = d_tail;
  for (int i = 3 * events + 1; i % kLanes; ++i) dots[i] = Vec{};
  for (int i = 0; i <= 3 * events; i += kLanes) store(sums + i, sum_each(dots + i));
  for (int event = 0; event < events; ++event) {
    const int t = token[event];
    d_factors.read[t][n] += sums[3 * event];
    d_factors.fade[t][n] += sums[3 * event + 1];
    d_factors.write[t][n] += sums[3 * event + 2];
  }
  d_factors.tail[n] += sums[3 * events];
}

}  // namespace

Block::Block(Scratch& scratch, Index count, Index width, Index chunks)
    : count(count),
      width(width),
      stride(round_up(width, kLanes)),
      state(scratch.zeros(count * stride)),
      d_state(scratch.zeros(chunks ? count * stride : 0)),
      kept_(scratch.take(chunks * count * stride)) {}

void Block::advance(const Plan& plan, Tokens<const float> v, Tokens<float> o) {
  for_each_slab(stride, [&](auto vectors, Index column) {
    Tile<vectors> values, outputs;
    values.fill(v, plan.tokens, column, width);
    if (!o.data) {
      for (Index n = 0; n < count; ++n) advance_row<false>(plan, n, state + n * stride + column, values, outputs);
      return;
    }
    outputs.fill(o, plan.tokens, column, width);
    for (Index n = 0; n < count; ++n) advance_row<true>(plan, n, state + n * stride + column, values, outputs);
    outputs.empty(o, plan.tokens, column, width);
  });
}

void Block::keep(Index chunk) { std::copy_n(state, count * stride, kept_ + chunk * count * stride); }

void Block::retreat(Index chunk, const Plan& plan, Tokens<const float> v, Tokens<const float> d_o, Tokens<float> d_v,
                    Factors& d_factors) {
  const Index columns = round_up(count, kLanes);
  for (auto* by_token : {d_factors.read, d_factors.fade, d_factors.write}) {
    clear_tokens(by_token[0], kBlock, 0, plan.tokens, columns);
  }
  std::fill_n(d_factors.tail, columns, 0.f);
  const float* first = kept_ + chunk * count * stride;
  for_each_slab(stride, [&](auto vectors, Index column) {
    Tile<vectors> values, d_outputs, d_values;
    values.fill(v, plan.tokens, column, width);
    d_outputs.fill(d_o, plan.tokens, column, width);
    d_values.fill(d_v, plan.tokens, column, width);
    for (Index n = 0; n < count; ++n) {
      const Index at = n * stride + column;
      retreat_row(plan, n, first + at, d_state + at, values, d_outputs, d_values, d_factors);
    }
    d_values.empty(d_v, plan.tokens, column, width);
  });
}

}  // namespace dragon::rows
