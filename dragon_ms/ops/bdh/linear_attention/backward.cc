// Linear attention, backward. No state was saved: one sweep rebuilds it from the start for the reads' gradients, and a
// second carries its gradient back from the end for the writes'.
#include "dragon_ms/native/gemm.h"
#include "dragon_ms/ops/bdh/linear_attention/problem.h"
#include "dragon_ms/ops/backends/cpu/sparse/products.h"

namespace dragon {
namespace {

class Backward {
 public:
  Backward(Call& call, bool carried)
      : p_(call, scratch_, carried),
        a_(p_.take_reads(call, "a")),
        scores_(p_.take_scores(call)),
        d_a_(p_.take_reads(call, "d_a")),
        d_last_state_(carried ? p_.take_state(call, "d_last_state") : nullptr),
        d_u_(p_.take_tokens(call, "d_u")),
        d_x_(p_.take_packed(call, "d_x"), p_.neurons),
        d_decay_(p_.take_decay(call, "d_log_decay")),
        d_first_state_(carried ? p_.take_state(call, "d_state") : nullptr),
        slices_(p_.sequences(), p_.neurons),
        d_scores_(scratch_.take(p_.sequences() * p_.blocks() * p_.chunk_blocks * kTileSize)),
        written_(p_.written_values(scratch_)),
        d_written_(scratch_, p_.uses_state() ? p_.sequences() * slices_.count() : 0, {1, p_.length}, p_.width),
        d_reads_(scratch_, p_.uses_state() ? p_.sequences() * p_.blocks() : 0, p_.width) {}

  void run() {
    parallel_for(p_.sequences() * p_.blocks(), [&](Index i) { prepare_block(i / p_.blocks(), i % p_.blocks()); });
    sweep(p_.sequences(), slices_, p_.groups_at_once(),
          [&](Index task, Index sequence, Span groups, bool first) { over_neurons(task, sequence, groups, first); });
    parallel_for(p_.rows * p_.blocks(), [&](Index i) { finish_block(i / p_.blocks(), i % p_.blocks()); });
    if (p_.gated) {
      parallel_for(p_.sequences(), [&](Index sequence) { forget_gradients(sequence); });
    } else {
      std::fill_n(d_decay_, Index(p_.heads), 0);  // it is fixed
    }
  }

 private:
  bool reads_state(Index c) const { return p_.first_state || c > 0; }
  bool writes_state(Index c) const { return p_.first_state || c + 1 < p_.chunks(); }

  // q is both query and key, so the scores' gradient is made symmetric, and one product then serves both roles.
  void prepare_block(Index sequence, Index late) const {
    Scratch scratch;
    const Links links = p_.links(sequence);
    const Index begin = p_.chunk_around(late).begin, tokens = extent(p_.length, late);
    const float* d_a = d_a_ + p_.token_offset(sequence, late);
    float* transposed = scratch.zeros(p_.width * kSide);
    transpose(d_a, p_.width, tokens, p_.width, transposed, kSide);
    for (Index early = begin; early <= late; ++early) {
      float* square = d_scores_ + p_.score_offset(sequence, early, late);
      const Index writers = extent(p_.length, early);
      gemm(writers, kSide, p_.width, {p_.u_block(sequence, early), p_.width}, transposed, kSide, square, kSide,
           Into::kOverwrite);
      std::fill(square + writers * kSide, square + kTileSize, 0);
      links.weigh(early, late, square);
      float* mirror = early == late ? scratch.take(kTileSize) : d_scores_ + p_.score_offset(sequence, late, early);
      transpose(square, kSide, kSide, kSide, mirror, kSide);
      if (early == late) add_scaled(square, mirror, kTileSize);
    }
    if (!p_.uses_state()) return;
    float factors[kSide];
    links.reads(begin * kSide, late, factors);
    d_reads_[sequence * p_.blocks() + late].read_rows(d_a, tokens, factors);
  }

  void over_neurons(Index task, Index sequence, Span groups, bool first) const {
    Scratch scratch;
    const Queries q(scratch, p_, sequence, groups);
    const StateRows rho(scratch, p_, sequence, groups);
    Tile* d_q = scratch.take<Tile>(kTilesAtOnce);
    const Index row = sequence * p_.blocks();

    if (p_.uses_state()) rho.read(p_.first_state);
    for (Index c = 0; p_.uses_state() && c < p_.chunks(); ++c) {
      const Span chunk = p_.chunk(c);
      q.make(chunk);
      for (Index block = chunk.begin; reads_state(c) && block < chunk.end; ++block) {
        for (Index i = 0; i < q.count(); ++i) sample(q(block, i).masks, rho[i], d_reads_[row + block], d_q[i]);
        write_d_x(sequence, block, groups, d_q, Into::kOverwrite);
      }
      if (c + 1 == p_.chunks()) break;
      rho.decay_over(p_.links(sequence), chunk);
      for (Index block = chunk.begin; block < chunk.end; ++block) {
        for (Index i = 0; i < q.count(); ++i) gather(q(block, i), written_[row + block], rho[i]);
      }
    }

    const StateRows& d_rho = rho;
    if (p_.uses_state()) d_rho.read(d_last_state_);
    for (Index c = p_.chunks(); c-- > 0;) {
      const Span chunk = p_.chunk(c);
      if (!p_.uses_state() || c + 1 < p_.chunks()) q.make(chunk);  // the first sweep left the last chunk's
      for (Index block = chunk.begin; block < chunk.end; ++block) {
        if (writes_state(c)) {
          const Panel d_written = d_written_.open(task, block, first);
          for (Index i = 0; i < q.count(); ++i) sample(q(block, i).masks, d_rho[i], written_[row + block], d_q[i]);
          for (Index i = 0; i < q.count(); ++i) scatter(q(block, i), d_rho[i], d_written);
        } else {
          for (Index i = 0; i < q.count(); ++i) as_panel(d_q[i]).clear();
        }
        for (Index other = chunk.begin; other < chunk.end; ++other) {
          const Panel square(d_scores_ + p_.score_offset(sequence, other, block), kSide);
          for (Index i = 0; i < q.count(); ++i) gather(q(other, i), square, as_panel(d_q[i]));
        }
        write_d_x(sequence, block, groups, d_q, reads_state(c) ? Into::kAdd : Into::kOverwrite);
      }
      if (!reads_state(c)) break;
      d_rho.decay_over(p_.links(sequence), chunk);
      for (Index block = chunk.begin; block < chunk.end; ++block) {
        for (Index i = 0; i < q.count(); ++i) gather(q(block, i), d_reads_[row + block], d_rho[i]);
      }
    }
    d_rho.write(d_first_state_);
  }

  void write_d_x(Index sequence, Index block, Span groups, Tile* d_q, Into into) const {
    const Index packed_block = sequence * p_.blocks() + block;
    Tile x;
    for (Index g = groups.begin; g < groups.end; ++g, d_q += p_.tiles_per_group()) {
      p_.x().read_masks(packed_block, g, x.masks);
      if (p_.rotation == kPope) p_.x().read_values(packed_block, g, x.masks, x);
      p_.rotator(sequence, block, g).backward(x, d_q);
      if (into == Into::kAdd) {
        d_x_.read_values(packed_block, g, x.masks, x);
        d_q->add(x);
      }
      d_x_.write_values(packed_block, g, x.masks, *d_q);
    }
  }

  // The gradient of u, from every head's scores and writes, and that of each head's write gate.
  void finish_block(Index b, Index block) const {
    const Index tokens = extent(p_.length, block), size = tokens * p_.width;
    float* d_u = d_u_ + p_.token_offset(b, block);
    std::fill_n(d_u, size, 0);
    for (Index sequence = b; sequence < p_.sequences(); sequence += p_.rows) {
      Scratch scratch;
      float* d_values = p_.gated ? scratch.zeros(size) : d_u;
      add_value_gradients(sequence, block, d_values);
      if (!p_.gated) continue;
      float* d_write = d_decay_ + (2 * sequence + 1) * p_.length + block * kSide;
      for (Index t = 0; t < tokens; ++t) {
        d_write[t] = dot(d_values + t * p_.width, p_.u_block(sequence, block) + t * p_.width, p_.width);
      }
      add_scaled(d_u, d_values, size);
    }
  }

  void add_value_gradients(Index sequence, Index early, float* d_values) const {
    const Index end = p_.chunk_around(early).end, tokens = extent(p_.length, early);
    for (Index late = early; late < end; ++late) {
      gemm(tokens, p_.width, extent(p_.length, late), {scores_ + p_.score_offset(sequence, early, late), kSide},
           d_a_ + p_.token_offset(sequence, late), p_.width, d_values, p_.width, Into::kAdd);
    }
    if (!writes_state(early / p_.chunk_blocks)) return;
    float factors[kSide];
    p_.links(sequence).writes(early, end * kSide, factors);
    for (Index slice = 0; slice < slices_.count(); ++slice) {
      d_written_.open(sequence * slices_.count() + slice, early, false).add_to_rows(d_values, tokens, factors);
    }
  }

  // A forget gate acts on the paths that pass it: all that began in the first state or at an earlier write, less those
  // that have ended at a read.
  void forget_gradients(Index sequence) const {
    const float* forget = p_.log_decay + 2 * sequence * p_.length;
    float *d_forget = d_decay_ + 2 * sequence * p_.length, *d_write = d_forget + p_.length;
    const Index b = sequence % p_.rows, state = (b * p_.heads + sequence / p_.rows) * p_.features();
    double passing = 0;
    for (Index row = state; p_.first_state && row < state + p_.features(); ++row) {
      passing += dot(p_.first_state + row * p_.width, d_first_state_ + row * p_.width, p_.width);
    }
    for (Index t = 0; t < p_.length; ++t) {
      const Index token = (sequence * p_.length + t) * p_.width;
      passing -= dot(a_ + token, d_a_ + token, p_.width);
      if (forget[t] < kLeastExponent) passing = 0;  // no path passes, so all that is left is rounding
      d_forget[t] = t < p_.lengths[b] ? passing : 0;
      passing += d_write[t];
    }
  }

  Scratch scratch_;
  Attention p_;
  const float *a_, *scores_, *d_a_, *d_last_state_;
  float* d_u_;
  Packed d_x_;
  float *d_decay_, *d_first_state_;
  Slices slices_;
  float* d_scores_;
  Panels written_;
  PartialSums d_written_;
  Panels d_reads_;
};

}  // namespace

DRAGON_OPERATOR(linear_attention_gradient) { Backward(call, false).run(); }
DRAGON_OPERATOR(linear_attention_carried_gradient) { Backward(call, true).run(); }

}  // namespace dragon
