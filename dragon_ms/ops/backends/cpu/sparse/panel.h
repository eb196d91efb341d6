// A panel is one vector of width D for each of a tile's 64 tokens, or for each of its 64 neurons. It is padded with
// zeros and stored in strips of columns, so that a strip is contiguous and fits the first-level cache.
#pragma once

#include "dragon_ms/native/threads.h"
#include "dragon_ms/ops/backends/cpu/sparse/tile.h"

namespace dragon {

constexpr int kStrip = kLanes == 16 ? 128 : 64;

class Panel {
 public:
  Panel(float* data, Index width) : data_(data), width_(width) {}

  static Index size(Index width) { return kSide * round_up(width, kSide); }

  // visit(first column, strip, padded width), which is also the stride of the strip's rows.
  template <class Visit>
  DRAGON_INLINE void for_each_strip(Visit visit) const {
    for (Index column = 0; column < width_; column += kStrip) {
      visit(column, strip(column), width_ - column > kSide ? kStrip : kSide);
    }
  }

  float* strip(Index column) const { return data_ + column * kSide; }
  Index width() const { return width_; }

  void clear() const { std::fill_n(data_, size(width_), 0); }
  void add(const Panel& other) const { add_scaled(data_, other.data_, size(width_)); }
  void scale(float factor) const;

  // From and to `count` rows of a matrix [..., D]. Each row is multiplied by its factor, if there are any.
  void read_rows(const float* rows, Index count, const float* factors = nullptr) const;
  void write_rows(float* rows, Index count) const;
  void add_to_rows(float* rows, Index count, const float* factors = nullptr) const;

  // From and to `count` columns of a matrix [D, stride].
  void read_columns(const float* columns, Index stride, Index count) const;
  void write_columns(float* columns, Index stride, Index count) const;

 private:
  float* data_;
  Index width_;
};

class Panels {
 public:
  Panels(Scratch& scratch, Index count, Index width) : data_(scratch.take(count * Panel::size(width))), width_(width) {}

  Panel operator[](Index i) const { return {data_ + i * Panel::size(width_), width_}; }

 private:
  float* data_;
  Index width_;
};

// A tile's values, as one vector over a block of tokens for each neuron.
inline Panel as_panel(Tile& tile) { return {tile.values[0], kSide}; }

}  // namespace dragon
