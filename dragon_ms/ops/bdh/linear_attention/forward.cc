// Linear attention, forward. Scores, reads and writes all visit only the neurons, or RoPE pairs, that fire.
#include "dragon_ms/native/gemm.h"
#include "dragon_ms/ops/bdh/linear_attention/problem.h"
#include "dragon_ms/ops/backends/cpu/sparse/products.h"

namespace dragon {
namespace {

class Forward {
 public:
  Forward(Call& call, bool carried)
      : p_(call, scratch_, carried),
        a_(p_.take_reads(call, "a")),
        scores_(p_.take_scores(call)),
        last_state_(carried ? p_.take_state(call, "last_state") : nullptr),
        slices_(p_.sequences(), p_.neurons),
        score_size_(p_.sequences() * p_.blocks() * p_.chunk_blocks * kTileSize),
        other_scores_(scratch_.take((slices_.count() - 1) * score_size_)),
        written_(p_.written_values(scratch_)),
        reads_(scratch_, p_.uses_state() ? p_.sequences() * slices_.count() : 0, {1, p_.length}, p_.width) {}

  void run() {
    sweep(p_.sequences(), slices_, p_.groups_at_once(),
          [&](Index task, Index sequence, Span groups, bool first) { over_neurons(task, sequence, groups, first); });
    parallel_for(p_.sequences() * p_.blocks(), [&](Index i) { finish_block(i / p_.blocks(), i % p_.blocks()); });
  }

 private:
  float* scores_of(Index slice) const { return slice ? other_scores_ + (slice - 1) * score_size_ : scores_; }
  bool reads_state(Index block) const { return p_.first_state || block >= p_.chunk_blocks; }

  // Adds these neurons' share of the scores and of the state's read-out, and carries their rows of the state along.
  void over_neurons(Index task, Index sequence, Span groups, bool first) const {
    Scratch scratch;
    const Queries q(scratch, p_, sequence, groups);
    const StateRows rho(scratch, p_, sequence, groups);
    if (p_.uses_state()) rho.read(p_.first_state);
    for (Index c = 0; c < p_.chunks(); ++c) {
      const Span chunk = p_.chunk(c);
      q.make(chunk);
      for (Index late = chunk.begin; late < chunk.end; ++late) {
        for (Index early = chunk.begin; early <= late; ++early) {
          const Panel square(scores_of(task % slices_.count()) + p_.score_offset(sequence, early, late), kSide);
          if (first) square.clear();
          for (Index i = 0; i < q.count(); ++i) scatter(q(early, i), as_panel(q(late, i)), square);
        }
        if (!reads_state(late)) continue;
        const Panel read = reads_.open(task, late, first);
        for (Index i = 0; i < q.count(); ++i) scatter(q(late, i), rho[i], read);
      }
      if (!last_state_ && c + 1 == p_.chunks()) break;
      rho.decay_over(p_.links(sequence), chunk);
      for (Index block = chunk.begin; block < chunk.end; ++block) {
        for (Index i = 0; i < q.count(); ++i) gather(q(block, i), written_[sequence * p_.blocks() + block], rho[i]);
      }
    }
    rho.write(last_state_);
  }

  void finish_block(Index sequence, Index late) const {
    const Links links = p_.links(sequence);
    const Index begin = p_.chunk_around(late).begin, tokens = extent(p_.length, late);
    float* a = a_ + p_.token_offset(sequence, late);
    for (Index early = begin; early <= late; ++early) {
      const Index offset = p_.score_offset(sequence, early, late);
      for (Index slice = 1; slice < slices_.count(); ++slice)
        add_scaled(scores_ + offset, scores_of(slice) + offset, kTileSize);
      links.weigh(early, late, scores_ + offset);
      gemm(tokens, p_.width, extent(p_.length, early), {scores_ + offset, 1, kSide}, p_.u_block(sequence, early),
           p_.width, a, p_.width, early == begin ? Into::kOverwrite : Into::kAdd);
    }
    if (!reads_state(late)) return;
    float factors[kSide];
    links.reads(begin * kSide, late, factors);
    for (Index slice = 0; slice < slices_.count(); ++slice) {
      reads_.open(sequence * slices_.count() + slice, late, false).add_to_rows(a, tokens, factors);
    }
  }

  Scratch scratch_;
  Attention p_;
  float *a_, *scores_, *last_state_;
  Slices slices_;
  Index score_size_;
  float* other_scores_;
  Panels written_;
  PartialSums reads_;
};

}  // namespace

DRAGON_OPERATOR(linear_attention) { Forward(call, false).run(); }
DRAGON_OPERATOR(linear_attention_carried) { Forward(call, true).run(); }

}  // namespace dragon
