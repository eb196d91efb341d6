// output = dropout(x relu(a Ev - threshold)) W. The gate is computed only where x fires, and the decoder only where y
// does. Neither g nor y leaves the cache: the backward pass keeps one bit for each, and recomputes those few values.
#include "dragon_ms/ops/backends/cpu/sparse/dropout.h"
#include "dragon_ms/ops/backends/cpu/sparse/products.h"
#include "dragon_ms/ops/backends/cpu/sparse/sweep.h"

namespace dragon {
namespace {

struct Inputs {
  Dim heads, rows, length, width, neurons, readers;
  float *a, *encoder_v, *decoder, *packed_x;
  float threshold, survivor_scale;
  int32_t drop_below;

  explicit Inputs(Call& call) {
    a = call.take("a", {readers, rows, length, width});
    encoder_v = call.take("encoder_v", {heads, width, neurons});
    decoder = call.take("decoder", {heads, neurons, width});
    require(heads > 0 && neurons > 0, "there must be at least one head and one neuron");
    require(readers == heads || readers == 1, "a must have one head, or as many as the weights");
    packed_x = take_packed(call, "x");
    const float* settings = call.take("settings", {3});
    threshold = settings[0], drop_below = settings[1], survivor_scale = settings[2];
  }

  float* take_packed(Call& call, const char* name) {
    return call.take(name, {heads, rows, blocks().per_row(), neurons, kPackedWidth});
  }
  int32_t* take_fired(Call& call) { return call.take<int32_t>("fired", {heads, rows, blocks().per_row(), neurons, 2}); }

  Blocks blocks() const { return {rows, length}; }
  Packed x() const { return {packed_x, neurons}; }
  Panels read_panels(Scratch& scratch) const { return token_panels(scratch, a, {readers * rows, length}, width); }
  Index read_block(Index h, Index block) const { return h % readers * blocks().count() + block; }
  Index fired_offset(Index packed_block, Index group) const { return 2 * (packed_block * neurons + group * kSide); }

  Resident resident(Scratch& scratch, float* matrices, Resident::Layout layout, Index h, Span groups) const {
    return {scratch, matrices + h * width * neurons, layout, neurons, width, groups};
  }
};

// Turns x into y, given the gate's drive wherever x's masks are set.
void gate(const Inputs& in, const Tile& drive, Tile& x) {
  for (int n = 0; n < kSide; ++n) {
    Mask fired = 0;
    DRAGON_UNROLL for (int t = 0; t < kSide; t += kLanes) {
      const Vec g = load(drive.values[n] + t) - in.threshold;
      const uint32_t bits = bits_above(g, Vec{}) & bits_at(x.masks[n], t);
      store(x.values[n] + t, keep(load(x.values[n] + t) * g * in.survivor_scale, bits));
      fired |= Mask{bits} << t;
    }
    x.masks[n] = fired;
  }
}

// From x, the drive and the gradient of y, makes y, the gradient of x and the gradient of the drive, in that order and
// in their places. The masks of `drive` say where y fired.
void gate_gradient(const Inputs& in, Tile& x, Tile& drive, Tile& d_y) {
  for (int n = 0; n < kSide; ++n) {
    const Mask fired = x.masks[n] = d_y.masks[n] = drive.masks[n];
    DRAGON_UNROLL for (int t = 0; t < kSide; t += kLanes) {
      const uint32_t bits = bits_at(fired, t);
      const Vec scaled_x = load(x.values[n] + t) * in.survivor_scale, d = load(d_y.values[n] + t);
      const Vec g = load(drive.values[n] + t) - in.threshold;
      store(x.values[n] + t, keep(scaled_x * g, bits));
      store(drive.values[n] + t, keep(d * g * in.survivor_scale, bits));
      store(d_y.values[n] + t, keep(d * scaled_x, bits));
    }
  }
}

}  // namespace

// `gate_port` is not read: see `encode`. `active` counts the non-zero entries of x and of y.
DRAGON_OPERATOR(gate_decode) {
  Inputs in(call);
  in.take_packed(call, "gate_port");
  const int32_t* token_keys = call.take<int32_t>("token_keys", {in.rows, in.length});
  const int32_t* neuron_keys = call.take<int32_t>("neuron_keys", {in.heads, in.neurons});
  float* output = call.take("output", {1, 1, in.rows, in.length, in.width});
  int32_t* fired = in.take_fired(call);
  float* active = call.take("active", {in.heads, 1, in.rows, 2});

  Scratch shared;
  const Blocks blocks = in.blocks();
  const Slices slices(in.heads, in.neurons);
  const Index tasks = in.heads * slices.count();
  const Panels reads = in.read_panels(shared);
  const PartialSums outputs(shared, tasks, blocks, in.width);
  Index* counts = shared.zeros<Index>(tasks * in.rows * 2);
  sweep(in.heads, slices, resident_groups(2, in.width), [&](Index task, Index h, Span groups, bool first) {
    Scratch scratch;
    const Resident encoder_v = in.resident(scratch, in.encoder_v, Resident::kNeuronColumns, h, groups).read();
    const Resident decoder = in.resident(scratch, in.decoder, Resident::kNeuronRows, h, groups).read();
    Tile activity, drive;
    for (Index block = 0; block < blocks.count(); ++block) {
      const Index packed_block = h * blocks.count() + block;
      const Panel sum = outputs.open(task, block, first);
      Index active_x = 0, active_y = 0;
      for (Index g = groups.begin; g < groups.end; ++g) {
        const Index neurons = extent(in.neurons, g);
        in.x().read(packed_block, g, activity);
        active_x += activity.active();
        if (in.drop_below) {
          drop(token_keys + blocks.first_token(block), blocks.tokens(block), neuron_keys + h * in.neurons + g * kSide,
               neurons, in.drop_below, activity.masks);
        }
        sample(activity.masks, encoder_v[g], reads[in.read_block(h, block)], drive);
        gate(in, drive, activity);
        active_y += activity.active();
        std::memcpy(fired + in.fired_offset(packed_block, g), activity.masks, neurons * sizeof(Mask));
        scatter(activity, decoder[g], sum);
      }
      Index* count = counts + 2 * (task * in.rows + block / blocks.per_row());
      count[0] += active_x, count[1] += active_y;
    }
  });
  outputs.join(output);
  std::fill_n(active, in.heads * in.rows * 2, 0);
  for (Index task = 0; task < tasks; ++task) {
    for (Index i = 0; i < in.rows * 2; ++i) active[task / slices.count() * in.rows * 2 + i] += counts[task * in.rows * 2 + i];
  }
}

DRAGON_OPERATOR(gate_decode_gradient) {
  Inputs in(call);
  const int32_t* fired = in.take_fired(call);
  const float* d_output = call.take("d_output", {1, 1, in.rows, in.length, in.width});
  float* d_a = call.take("d_a", {in.readers, in.rows, in.length, in.width});
  float* d_encoder_v = call.take("d_encoder_v", {in.heads, in.width, in.neurons});
  float* d_decoder = call.take("d_decoder", {in.heads, in.neurons, in.width});
  const Packed d_x(in.take_packed(call, "d_x"), in.neurons);

  Scratch shared;
  const Blocks blocks = in.blocks();
  const Slices slices(in.heads, in.neurons);
  const Panels reads = in.read_panels(shared);
  const PartialSums d_reads(shared, in.heads * slices.count(), blocks, in.width);
  const Panels d_outputs = token_panels(shared, d_output, blocks, in.width);
  sweep(in.heads, slices, resident_groups(4, in.width), [&](Index task, Index h, Span groups, bool first) {
    Scratch scratch;
    const Resident encoder_v = in.resident(scratch, in.encoder_v, Resident::kNeuronColumns, h, groups).read();
    const Resident decoder = in.resident(scratch, in.decoder, Resident::kNeuronRows, h, groups).read();
    const Resident d_gate_weights = in.resident(scratch, d_encoder_v, Resident::kNeuronColumns, h, groups).clear();
    const Resident d_decoder_weights = in.resident(scratch, d_decoder, Resident::kNeuronRows, h, groups).clear();
    Tile x_then_y, drive_then_d_x, d_y_then_d_drive;
    Mask x_masks[kSide];
    for (Index block = 0; block < blocks.count(); ++block) {
      const Index packed_block = h * blocks.count() + block;
      const Panel read = reads[in.read_block(h, block)], d_read = d_reads.open(task, block, first);
      for (Index g = groups.begin; g < groups.end; ++g) {
        Mask* y_masks = drive_then_d_x.masks;
        std::fill_n(y_masks, kSide, 0);
        std::memcpy(y_masks, fired + in.fired_offset(packed_block, g), extent(in.neurons, g) * sizeof(Mask));
        in.x().read_masks(packed_block, g, x_masks);
        in.x().read_values(packed_block, g, x_masks, x_then_y);
        sample(y_masks, encoder_v[g], read, drive_then_d_x);
        sample(y_masks, decoder[g], d_outputs[block], d_y_then_d_drive);
        gate_gradient(in, x_then_y, drive_then_d_x, d_y_then_d_drive);
        d_x.write_values(packed_block, g, x_masks, drive_then_d_x);
        gather(x_then_y, d_outputs[block], d_decoder_weights[g]);
        gather(d_y_then_d_drive, read, d_gate_weights[g]);
        scatter(d_y_then_d_drive, encoder_v[g], d_read);
      }
    }
    d_gate_weights.write(), d_decoder_weights.write();
  });
  d_reads.join(d_a, in.readers);
}

}  // namespace dragon
