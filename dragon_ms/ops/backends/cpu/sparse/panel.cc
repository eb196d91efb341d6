#include "dragon_ms/ops/backends/cpu/sparse/panel.h"

namespace dragon {

void Panel::scale(float factor) const {
  if (factor == 0) return clear();  // also rids it of infinities
  if (factor == 1) return;
  for (Index i = 0, count = size(width_); i < count; ++i) data_[i] *= factor;
}

void Panel::read_rows(const float* rows, Index count, const float* factors) const {
  for_each_strip([&](Index column, float* strip, int stride) {
    for (Index r = 0; r < count; ++r) {
      const float* from = rows + r * width_ + column;
      const float factor = factors ? factors[r] : 1;
      for (int c = 0; c < stride; c += kLanes) {
        store(strip + r * stride + c, factor * load_first(from + c, width_ - column - c));
      }
    }
    std::fill(strip + count * stride, strip + kSide * stride, 0);
  });
}

void Panel::write_rows(float* rows, Index count) const {
  for_each_strip([&](Index column, const float* strip, int stride) {
    const Index real = std::min<Index>(stride, width_ - column);
    for (Index r = 0; r < count; ++r) {
      for (int c = 0; c < real; c += kLanes) {
        store_first(rows + r * width_ + column + c, load(strip + r * stride + c), real - c);
      }
    }
  });
}

void Panel::add_to_rows(float* rows, Index count, const float* factors) const {
  for_each_strip([&](Index column, const float* strip, int stride) {
    const Index real = std::min<Index>(stride, width_ - column);
    for (Index r = 0; r < count; ++r) {
      add_scaled(rows + r * width_ + column, strip + r * stride, real, factors ? factors[r] : 1);
    }
  });
}

void Panel::read_columns(const float* columns, Index stride, Index count) const {
  if (count < kSide || width_ % kSide) clear();
  for_each_strip([&](Index column, float* strip, int strip_stride) {
    transpose(columns + column * stride, stride, std::min<Index>(strip_stride, width_ - column), count, strip,
              strip_stride);
  });
}

void Panel::write_columns(float* columns, Index stride, Index count) const {
  for_each_strip([&](Index column, const float* strip, int strip_stride) {
    transpose(strip, strip_stride, count, std::min<Index>(strip_stride, width_ - column), columns + column * stride,
              stride);
  });
}

}  // namespace dragon
