// A tile is the activity of 64 neurons over 64 tokens. It is dense while it is worked on, and packed in main memory.
#pragma once

#include "dragon_ms/native/simd.h"

namespace dragon {

constexpr int kSide = 64;  // of a tile: a block of tokens, and a group of neurons
constexpr int kTileSize = kSide * kSide;

using Mask = uint64_t;  // a bit for each token of a block

DRAGON_INLINE Mask first_bits(Index count) { return count >= kSide ? ~Mask{0} : (Mask{1} << count) - 1; }
DRAGON_INLINE int count_bits(Mask mask) { return __builtin_popcountll(mask); }

inline int count_active(const Mask* masks) {
  int count = 0;
  for (int n = 0; n < kSide; ++n) count += count_bits(masks[n]);
  return count;
}

// The bits of the vector that starts at token t.
DRAGON_INLINE uint32_t bits_at(Mask mask, int t) { return mask >> t & ((1 << kLanes) - 1); }

// How many of `size` tokens or neurons fall into block or group `index`.
DRAGON_INLINE Index extent(Index size, Index index) { return std::min<Index>(kSide, size - index * kSide); }

struct alignas(64) Tile {
  float values[kSide][kSide];  // [neuron][token]; zero where the mask is clear, if the tile is a product's factor
  Mask masks[kSide];

  int active() const { return count_active(masks); }

  void add(const Tile& other) { add_scaled(values[0], other.values[0], kTileSize); }
};

// Writes a row's marked values to `stream`, and returns the new end. It may scribble up to a vector beyond that.
DRAGON_INLINE float* pack_row(const float* row, Mask mask, float* stream) {
  DRAGON_UNROLL for (int t = 0; t < kSide; t += kLanes) {
    store(stream, compress(load(row + t), bits_at(mask, t)));
    stream += count_bits(bits_at(mask, t));
  }
  return stream;
}

DRAGON_INLINE const float* unpack_row(const float* stream, Mask mask, float* row) {
  DRAGON_UNROLL for (int t = 0; t < kSide; t += kLanes) {
    store(row + t, expand(load(stream), bits_at(mask, t)));
    stream += count_bits(bits_at(mask, t));
  }
  return stream;
}

// x [H, B, T, N] as a float32 tensor [H, B, blocks, N, kPackedWidth]. Each tile's slot holds its masks and then only
// its non-zero values. The rest of the slot is room for the densest case, and is neither read nor written.
// A gradient of x has values at the same places, and no masks of its own.
constexpr Index kPackedWidth = kSide + sizeof(Mask) / sizeof(float);

class Packed {
 public:
  Packed(float* data, Index neurons) : data_(data), neurons_(neurons) {}

  // `block` counts through all heads and rows.
  void read_masks(Index block, Index group, Mask* masks) const {
    const Index count = extent(neurons_, group);
    std::memcpy(masks, slot(block, group), count * sizeof(Mask));
    std::fill(masks + count, masks + kSide, 0);
  }

  void read_values(Index block, Index group, const Mask* masks, Tile& tile) const {
    const Index count = extent(neurons_, group);
    const float* stream = values(block, group);
    for (Index n = 0; n < count; ++n) stream = unpack_row(stream, masks[n], tile.values[n]);
    std::memset(tile.values + count, 0, (kSide - count) * sizeof(tile.values[0]));
  }

  // The sum of this gradient and another, at the tile's masks.
  void read_sum(const Packed& other, Index block, Index group, Tile& tile) const {
    const float *ours = values(block, group), *theirs = other.values(block, group);
    alignas(64) float sum[kTileSize + kLanes];
    for (int i = 0, active = tile.active(); i < active; i += kLanes) store(sum + i, load(ours + i) + load(theirs + i));
    const float* stream = sum;
    for (int n = 0; n < kSide; ++n) stream = unpack_row(stream, tile.masks[n], tile.values[n]);
  }

  void write_values(Index block, Index group, const Mask* masks, const Tile& tile) const {
    const Index count = extent(neurons_, group);
    float* stream = values(block, group);
    for (Index n = 0; n < count; ++n) stream = pack_row(tile.values[n], masks[n], stream);
  }

  void read(Index block, Index group, Tile& tile) const {
    read_masks(block, group, tile.masks);
    read_values(block, group, tile.masks, tile);
  }

  void write(Index block, Index group, const Tile& tile) const {
    std::memcpy(slot(block, group), tile.masks, extent(neurons_, group) * sizeof(Mask));
    write_values(block, group, tile.masks, tile);
  }

 private:
  float* values(Index block, Index group) const {
    return slot(block, group) + extent(neurons_, group) * (kPackedWidth - kSide);
  }
  float* slot(Index block, Index group) const { return data_ + (block * neurons_ + group * kSide) * kPackedWidth; }

  float* data_;
  Index neurons_;
};

}  // namespace dragon
