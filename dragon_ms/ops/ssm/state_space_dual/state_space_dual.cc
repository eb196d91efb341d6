// The scan of Mamba-2 and Mamba-3 on the shared rows: one task for each head of each row of the batch.
#include "dragon_ms/ops/ssm/decayed_attention/rows.h"

namespace dragon {
namespace {

using rows::kBlock;
using rows::kChunk;

struct Arguments {
  Dim batch, time, groups, size, heads, width;
  const float *q, *k, *v, *log_decay, *write, *own, *skip, *state;
  TokenFlags flags;

  explicit Arguments(Call& call) {
    q = take_keys(call, "q"), k = take_keys(call, "k"), v = take_values(call, "v");
    log_decay = take_gates(call, "log_decay"), write = take_gates(call, "write"), own = take_gates(call, "own");
    skip = call.take("skip", {heads});
    flags = TokenFlags(call, batch, time);
    state = take_state(call, "state");
    require(groups > 0 && heads % groups == 0, "the groups must divide the heads");
    require(size > 0, "the state must not be empty");
  }

  float* take_keys(Call& call, const char* name) { return call.take(name, {batch, time, groups, size}); }
  float* take_values(Call& call, const char* name) { return call.take(name, {batch, time, heads, width}); }
  float* take_gates(Call& call, const char* name) { return call.take(name, {batch, time, heads}); }
  float* take_state(Call& call, const char* name) { return call.take(name, {batch, heads, width, size}); }
};

struct Gradients {
  float *q, *k, *v, *log_decay, *write, *own, *skip;
};

// One head along one row of the batch.
struct Head {
  const Arguments& in;
  const Index row, head, length = in.flags.length(row), chunks = ceil_div(length, kChunk);
  const Index value_stride = in.heads * in.width, state_offset = (row * in.heads + head) * in.width * in.size;

  // Where token t is in the gates, the values and the keys.
  Index gate(Index t) const { return (row * in.time + t) * in.heads + head; }
  Index value(Index t) const { return gate(t) * in.width; }
  Index key(Index t) const { return ((row * in.time + t) * in.groups + head * in.groups / in.heads) * in.size; }

  float score(Index t) const { return dot(in.q + key(t), in.k + key(t), in.size); }
  float direct(Index t) const { return in.own[gate(t)] * score(t) + in.skip[head]; }

  void prefetch(const float* values, Index chunk) const {
    if (chunk < 0 || chunk >= chunks) return;
    prefetch_tokens(values + value(chunk * kChunk), value_stride, std::min(kChunk, length - chunk * kChunk), in.width);
  }

  // The rows are the state's columns `first` and on.
  void load_rows(const float* from, Index first, const rows::Block& block, float* to) const {
    transpose(from + state_offset + first, in.size, in.width, block.count, to, block.stride);
  }
  void store_rows(const float* from, Index first, const rows::Block& block, float* to) const {
    transpose(from, block.stride, block.count, in.width, to + state_offset + first, in.size);
  }

  void plan_chunk(Index chunk, Index first, Index count, rows::Plan& plan) const {
    const Index start = chunk * kChunk;
    plan.tokens = std::min(kChunk, length - start);
    std::fill_n(plan.takes_part, count, ~uint32_t{0} >> (32 - plan.tokens));
    std::fill_n(plan.factors.tail, count, 1.f);
    for (Index t = 0; t < plan.tokens; ++t) {
      const Vec fade = in.flags.resets(row, start + t) ? Vec{} : exp(splat(in.log_decay[gate(start + t)]));
      const Index keys = key(start + t) + first;
      for (Index n = 0; n < count; n += kLanes) {
        store(plan.factors.read[t] + n, fade * load_first(in.q + keys + n, count - n));
        store(plan.factors.fade[t] + n, fade);
        store(plan.factors.write[t] + n, in.write[gate(start + t)] * load_first(in.k + keys + n, count - n));
      }
    }
  }

  void forward(float* o, float* final_state) const {
    rows::Plan plan;
    for (Index first = 0; first < in.size; first += kBlock) {
      Scratch scratch;
      rows::Block block(scratch, std::min(kBlock, in.size - first), in.width);
      load_rows(in.state, first, block, block.state);
      for (Index chunk = 0, start = 0; chunk < chunks; ++chunk, start += kChunk) {
        plan_chunk(chunk, first, block.count, plan);
        for (Index t = start; first == 0 && t < start + plan.tokens; ++t) scale(in.v, direct(t), o, t);
        prefetch(in.v, chunk + 1), prefetch(o, chunk + 1);
        block.advance(plan, {in.v + value(start), value_stride}, {o + value(start), value_stride});
      }
      store_rows(block.state, first, block, final_state);
    }
    clear_tokens(o + value(0), value_stride, length, in.time, in.width);
  }

  void backward(const float* d_o, const float* d_final, const Gradients& d, float* d_state) const {
    rows::Plan plan;
    rows::Factors d_factors;
    double d_skip = 0;
    for (Index first = 0; first < in.size; first += kBlock) {
      Scratch scratch;
      rows::Block block(scratch, std::min(kBlock, in.size - first), in.width, chunks + 1);
      load_rows(in.state, first, block, block.state);
      for (Index chunk = 0; chunk < chunks; ++chunk) {
        block.keep(chunk);
        if (chunk + 1 == chunks) break;
        plan_chunk(chunk, first, block.count, plan);
        prefetch(in.v, chunk + 1);
        block.advance(plan, {in.v + value(chunk * kChunk), value_stride}, {});
      }
      load_rows(d_final, first, block, block.d_state);
      for (Index chunk = chunks - 1; chunk >= 0; --chunk) {
        const Index start = chunk * kChunk, at = value(start);
        plan_chunk(chunk, first, block.count, plan);
        for (Index t = start; first == 0 && t < start + plan.tokens; ++t) d_skip += start_gradients(t, d_o, d);
        prefetch(in.v, chunk - 1), prefetch(d_o, chunk - 1), prefetch(d.v, chunk - 1);
        block.retreat(chunk, plan, {in.v + at, value_stride}, {d_o + at, value_stride}, {d.v + at, value_stride},
                      d_factors);
        for (Index t = 0; t < plan.tokens; ++t) absorb(start, t, first, block.count, plan.factors, d_factors, d);
      }
      store_rows(block.d_state, first, block, d_state);
    }
    d.skip[row * in.heads + head] = d_skip;
    clear_tokens(d.v + value(0), value_stride, length, in.time, in.width);
    for (float* keys : {d.q, d.k}) clear_tokens(keys + key(0), in.groups * in.size, length, in.time, in.size);
    for (float* gates : {d.log_decay, d.write, d.own}) clear_tokens(gates + gate(0), in.heads, length, in.time, 1);
  }

  void scale(const float* from, float factor, float* to, Index t) const {
    const Index at = value(t), width = in.width;
    for (Index i = at; i < at + width; ++i) to[i] = factor * from[i];
  }

  // Sets a token's gradients to those of its direct term, and returns that of `skip`.
  float start_gradients(Index t, const float* d_o, const Gradients& d) const {
    const float d_direct = dot(d_o + value(t), in.v + value(t), in.width), d_score = d_direct * in.own[gate(t)];
    scale(d_o, direct(t), d.v, t);
    for (Index i = key(t), end = i + in.size; i < end; ++i) d.q[i] = d_score * in.k[i], d.k[i] = d_score * in.q[i];
    d.own[gate(t)] = d_direct * score(t);
    d.log_decay[gate(t)] = d.write[gate(t)] = 0;
    return d_direct;
  }

  void absorb(Index start, Index t, Index first, Index count, const rows::Factors& factors,
              const rows::Factors& d_factors, const Gradients& d) const {
    const Index keys = key(start + t) + first, at = gate(start + t);
    add_scaled(d.q + keys, d_factors.read[t], count, factors.fade[t][0]);
    add_scaled(d.k + keys, d_factors.write[t], count, in.write[at]);
    d.log_decay[at] += dot(d_factors.read[t], factors.read[t], count) + dot(d_factors.fade[t], factors.fade[t], count);
    d.write[at] += dot(d_factors.write[t], in.k + keys, count);
  }
};

}  // namespace

DRAGON_OPERATOR(state_space_dual) {
  Arguments in(call);
  float* o = in.take_values(call, "o");
  float* final_state = in.take_state(call, "final state");
  parallel_for(in.batch * in.heads,
               [&](Index task) { Head{in, task / in.heads, task % in.heads}.forward(o, final_state); });
}

DRAGON_OPERATOR(state_space_dual_gradient) {
  Arguments in(call);
  const float* d_o = in.take_values(call, "d_o");
  const float* d_final = in.take_state(call, "d_final");
  const Gradients d{in.take_keys(call, "d_q"),          in.take_keys(call, "d_k"),      in.take_values(call, "d_v"),
                    in.take_gates(call, "d_log_decay"), in.take_gates(call, "d_write"), in.take_gates(call, "d_own"),
                    call.take("d_skip", {in.heads})};
  float* d_state = in.take_state(call, "d_state");

  // The heads of a group each have their own gradients of its q and k, and the rows their own of `skip`.
  Scratch scratch;
  const Index members = in.heads / in.groups, keys = in.batch * in.time * in.groups * in.size;
  float *d_q = scratch.take(members * keys), *d_k = scratch.take(members * keys);
  float* d_skip = scratch.take(in.batch * in.heads);
  parallel_for(in.batch * in.heads, [&](Index task) {
    const Index head = task % in.heads, member = head % members;
    Gradients own = d;
    own.q = d_q + member * keys, own.k = d_k + member * keys, own.skip = d_skip;
    Head{in, task / in.heads, head}.backward(d_o, d_final, own, d_state);
  });
  sum_in_order(d_q, members, keys, d.q);
  sum_in_order(d_k, members, keys, d.k);
  sum_in_order(d_skip, in.batch, in.heads, d.skip);
}

}  // namespace dragon
