#include "dragon_ms/ops/backends/cpu/sparse/products.h"

#include <atomic>

#include "dragon_ms/native/gemm.h"

namespace dragon {
namespace {

// The densities at which the dense product overtakes the sparse one, measured with AVX2.
constexpr float kSumLimit = 0.8f, kSampleLimit = 0.72f;

enum Path { kByDensity, kAlwaysDense, kAlwaysSparse };
std::atomic<int> forced_path{kByDensity};

bool is_dense(int active, float limit) {
  return forced_path == kByDensity ? active > limit * kTileSize : forced_path == kAlwaysDense;
}

DRAGON_INLINE Index pop_bit(Mask& mask) {
  const Index bit = __builtin_ctzll(mask);
  mask &= mask - 1;
  return bit;
}

// From a mask of tokens for each neuron to a mask of neurons for each token, by swapping ever smaller squares.
void transpose_masks(const Mask* masks, Mask* turned) {
  std::copy_n(masks, kSide, turned);
  Mask low_halves = 0xFFFFFFFF;
  DRAGON_UNROLL for (int side = kSide / 2; side > 0; side /= 2, low_halves ^= low_halves << side) {
    for (int first = 0; first < kSide; first += 2 * side) {
      for (int i = first; i < first + side; ++i) {
        const Mask difference = (turned[i] >> side ^ turned[i + side]) & low_halves;
        turned[i] ^= difference << side, turned[i + side] ^= difference;
      }
    }
  }
}

// One pass holds part of a panel's row in registers, and walks the rows of the other panel that its mask names.
template <int Stride>
struct Pass {
  static constexpr int kVectors = std::min(Stride / kLanes, kRegisters / 2), kColumns = kVectors * kLanes;

  // Hides the sum from the compiler, which would fold it into each load: Intel splits such loads into two operations.
  static DRAGON_INLINE const float* row_of(const float* rows, Index i) {
    const float* row = rows + i * Stride;
    asm("" : "+r"(row));
    return row;
  }

  // sums[i] += the sum over j of factors[i * Outer + j * Inner] rows[j]
  template <int Outer, int Inner>
  static void add_rows(const Mask* masks, const float* factors, const float* rows, float* sums) {
    for (int i = 0; i < kSide; ++i, factors += Outer, sums += Stride) {
      Mask mask = masks[i];
      if (!mask) continue;
      Vec held[kVectors];
      DRAGON_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = load(sums + v * kLanes);
      do {
        const Index j = pop_bit(mask);
        const float* row = row_of(rows, j);
        const Vec factor = splat(factors[j * Inner]);
        DRAGON_UNROLL for (int v = 0; v < kVectors; ++v) held[v] += factor * load(row + v * kLanes);
      } while (mask);
      DRAGON_UNROLL for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, held[v]);
    }
  }

  // Adds each active entry's dot product to its place in the stream. Lanes are summed a vector of entries at a time.
  static void sample(const Mask* masks, const float* neurons, const float* tokens, float* stream) {
    constexpr int kChains = 2;  // short chains, because the processor waits for each multiply-add in a chain
    Vec products[2 * kSide];
    Index waiting = 0;
    const auto sum_lanes_of = [&](Index count) {
      for (Index i = 0; i < count; i += kLanes) store(stream + i, load(stream + i) + sum_each(products + i));
      stream += count;
    };
    for (int n = 0; n < kSide; ++n, neurons += Stride) {
      Mask mask = masks[n];
      if (!mask) continue;
      Vec held[kVectors];
      DRAGON_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = load(neurons + v * kLanes);
      do {
        const float* row = row_of(tokens, pop_bit(mask));
        Vec sums[kChains];
        DRAGON_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec product = held[v] * load(row + v * kLanes);
          sums[v % kChains] = v < kChains ? product : sums[v % kChains] + product;
        }
        products[waiting++] = sums[0] + sums[1];
      } while (mask);
      if (waiting < kSide) continue;
      const Index whole = waiting / kLanes * kLanes;
      sum_lanes_of(whole);
      waiting -= whole;
      for (Index i = 0; i < waiting; ++i) products[i] = products[whole + i];
    }
    std::fill_n(products + waiting, kLanes, Vec{});
    sum_lanes_of(waiting);
  }
};

// run(the Pass for this strip, offset of its columns), for all columns of a panel.
template <class Run>
DRAGON_INLINE void for_each_pass(const Panel& panel, Run run) {
  panel.for_each_strip([&](Index column, const float*, int stride) {
    const auto passes = [&](auto pass) {
      const Index real = std::min<Index>(stride, panel.width() - column);
      for (int c = 0; c < real; c += pass.kColumns) run(pass, column * kSide + c);
    };
    stride == kStrip ? passes(Pass<kStrip>()) : passes(Pass<kSide>());
  });
}

template <int Outer, int Inner>
void add_sparse_product(const Mask* masks, const Tile& tile, const Panel& rows, const Panel& sums) {
  for_each_pass(rows, [&](auto pass, Index at) {
    pass.template add_rows<Outer, Inner>(masks, tile.values[0], rows.strip(0) + at, sums.strip(0) + at);
  });
}

void add_dense_product(Strided left, const Panel& rows, const Panel& sums) {
  rows.for_each_strip([&](Index column, const float* strip, int stride) {
    gemm(kSide, stride, kSide, left, strip, stride, sums.strip(column), stride, Into::kAdd);
  });
}

}  // namespace

// For tests and measurements: 0 chooses by density, 1 is always dense and 2 always sparse.
DRAGON_EXPORT void dragon_force_path(int path) { forced_path = path; }

void gather(const Tile& tile, const Panel& tokens, const Panel& neurons) {
  if (is_dense(tile.active(), kSumLimit)) return add_dense_product({tile.values[0], kSide}, tokens, neurons);
  add_sparse_product<kSide, 1>(tile.masks, tile, tokens, neurons);
}

void scatter(const Tile& tile, const Panel& neurons, const Panel& tokens) {
  if (is_dense(tile.active(), kSumLimit)) return add_dense_product({tile.values[0], 1, kSide}, neurons, tokens);
  Mask by_token[kSide];  // holding each token's sum in registers spares a store for every multiply-add
  transpose_masks(tile.masks, by_token);
  add_sparse_product<1, kSide>(by_token, tile, neurons, tokens);
}

void sample(const Mask* masks, const Panel& neurons, const Panel& tokens, Tile& tile) {
  const int active = count_active(masks);
  if (is_dense(active, kSampleLimit)) {
    Scratch scratch;
    float* transposed = scratch.take(tokens.width() * kSide);
    tokens.write_columns(transposed, kSide, kSide);
    return project(neurons, transposed, tile);
  }
  alignas(64) float values[kTileSize + kLanes];
  std::fill_n(values, active + kLanes, 0);
  for_each_pass(tokens,
                [&](auto pass, Index at) { pass.sample(masks, neurons.strip(0) + at, tokens.strip(0) + at, values); });
  const float* stream = values;
  for (int n = 0; n < kSide; ++n) stream = unpack_row(stream, masks[n], tile.values[n]);
}

void project(const Panel& neurons, const float* transposed_tokens, Tile& tile) {
  if (neurons.width() == 0) std::fill_n(tile.values[0], kTileSize, 0);
  neurons.for_each_strip([&](Index column, const float* strip, int stride) {
    gemm(kSide, kSide, std::min<Index>(stride, neurons.width() - column), {strip, stride},
         transposed_tokens + column * kSide, kSide, tile.values[0], kSide, column ? Into::kAdd : Into::kOverwrite);
  });
}

}  // namespace dragon
