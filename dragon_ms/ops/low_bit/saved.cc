#include "dragon_ms/ops/low_bit/saved.h"

namespace dragon {
namespace {

// IEEE half precision for magnitudes up to 2^15. Those below its normal range, 2^-14, become zero.
constexpr uint32_t kExponentShift = (127 - 15) << 23, kSmallestNormal = (127 - 14) << 23;

DRAGON_INLINE uint16_t to_half(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  const uint32_t size = bits & INT32_MAX;
  return size < kSmallestNormal ? 0 : (bits >> 16 & 0x8000) | (size - kExponentShift + 0x1000) >> 13;
}

DRAGON_INLINE float from_half(uint32_t half) {
  const uint32_t bits = half ? (half & 0x8000) << 16 | (((half & 0x7FFF) << 13) + kExponentShift) : 0;
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

DRAGON_INLINE int32_t to_code(float value) { return value + std::copysign(0.5f, value); }

typedef uint16_t __attribute__((may_alias)) Half;

}  // namespace

void save_values(const float* __restrict values, Index count, int bits, int32_t* __restrict words) {
  int8_t* bytes = reinterpret_cast<int8_t*>(words);
  if (bits == kFloatBits) {
    std::memcpy(words, values, count * sizeof(float));
  } else if (bits == 16) {
    for (Index i = 0; i < count; ++i) reinterpret_cast<Half*>(words)[i] = to_half(values[i]);
  } else if (bits == 8) {
    for (Index i = 0; i < count; ++i) bytes[i] = to_code(values[i]);
  } else {
    for (Index i = 0; i < count / 2; ++i)
      bytes[i] = (to_code(values[2 * i]) & 15) | (to_code(values[2 * i + 1]) & 15) << 4;
    if (count % 2) bytes[count / 2] = to_code(values[count - 1]) & 15;
  }
}

void load_values(const int32_t* __restrict words, Index count, int bits, float* __restrict values) {
  const int8_t* bytes = reinterpret_cast<const int8_t*>(words);
  const auto low = [](int8_t byte) { return ((byte & 15) ^ 8) - 8; };
  if (bits == kFloatBits) {
    std::memcpy(values, words, count * sizeof(float));
  } else if (bits == 16) {
    for (Index i = 0; i < count; ++i) values[i] = from_half(reinterpret_cast<const Half*>(words)[i]);
  } else if (bits == 8) {
    std::copy_n(bytes, count, values);
  } else {
    for (Index i = 0; i < count / 2; ++i) values[2 * i] = low(bytes[i]), values[2 * i + 1] = bytes[i] >> 4;
    if (count % 2) values[count - 1] = low(bytes[count / 2]);
  }
}

SavedVectors::SavedVectors(Call& call, const char* name, LayerSizes& n, int bits, const float* peaks)
    : sizes_(n),
      bits_(bits),
      peaks_(peaks),
      words_(call.take<int32_t>(name, {n.readers, n.rows, n.length, words_for(n.width, bits)})) {
  require(n.readers == n.heads || n.readers == 1, "the vectors must have one head, or as many as the weights");
}

void SavedVectors::write(Index vector, float* values) const {
  map_values(values, sizes_.width, values, [size = scale(vector)](Vec value) { return value / size; });
  save_values(values, sizes_.width, bits_, words(vector));
}

Panels SavedVectors::panels(Scratch& scratch) const {
  const Blocks blocks{sizes_.readers * sizes_.rows, sizes_.length};
  const Index width = sizes_.width;
  const Panels panels(scratch, blocks.count(), width);
  parallel_for(blocks.count(), [&](Index block) {
    Scratch own;
    float *vectors = own.take(kSide * width), scales[kSide];
    for (Index t = 0, first = blocks.first_token(block); t < blocks.tokens(block); ++t) {
      load_values(words(first + t), width, bits_, vectors + t * width);
      scales[t] = scale(first + t);
    }
    panels[block].read_rows(vectors, blocks.tokens(block), scales);
  });
  return panels;
}

SavedTiles::SavedTiles(Call& call, const char* name, LayerSizes& n, int bits)
    : bits_(bits),
      words_(call.take<int32_t>(name, {n.heads, n.rows, n.blocks().per_row(), n.neurons, neuron_words()})),
      neurons_(n.neurons) {}

void SavedTiles::write(Index block, Index group, const Tile& tile) const {
  const Index count = extent(neurons_, group);
  std::memcpy(slot(block, group), tile.masks, count * sizeof(Mask));
  if (!bits_) return;
  float stream[kTileSize + kLanes], *end = stream;
  for (Index n = 0; n < count; ++n) end = pack_row(tile.values[n], tile.masks[n], end);
  save_values(stream, end - stream, bits_, slot(block, group) + count * kMaskWords);
}

void SavedTiles::read(Index block, Index group, Tile& tile) const {
  const Index count = extent(neurons_, group);
  std::memcpy(tile.masks, slot(block, group), count * sizeof(Mask));
  std::fill(tile.masks + count, tile.masks + kSide, 0);
  if (!bits_) return;
  float stream[kTileSize + kLanes];
  load_values(slot(block, group) + count * kMaskWords, tile.active(), bits_, stream);
  const float* next = stream;
  for (int n = 0; n < kSide; ++n) next = unpack_row(next, tile.masks[n], tile.values[n]);
}

}  // namespace dragon
