// Elementary functions on vectors, from their Taylor series, to a few units in float32's last place.
#pragma once

#include "dragon_ms/native/simd.h"

namespace dragon {

// c0 + x (c1 + x (c2 + ...))
template <class... Rest>
DRAGON_INLINE Vec polynomial(Vec x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return float(first) + x * polynomial(x, rest...);
  }
}

// Adding this leaves a float32 no bits for a fraction, and puts the rounded integer in its low bits.
constexpr float kRounder = 1.5f * (1 << 23);

DRAGON_INLINE Vec nearest_integer(Vec x) { return (x + kRounder) - kRounder; }

constexpr float kLeastExponent = -87;

// Zero below that, where the result would be denormal; the largest results saturate near float32's limit.
DRAGON_INLINE Vec exp(Vec x) {
  constexpr float kLog2E = 1.44269504f, kLn2Coarse = 0.693359375f, kLn2Rest = -2.12194440e-4f;
  const Vec bounded = min(splat(88), max(splat(kLeastExponent), x));  // in this order a NaN passes through
  const Vec shifted = bounded * kLog2E + kRounder, doublings = shifted - kRounder;
  const Vec rest = bounded - doublings * kLn2Coarse - doublings * kLn2Rest;
  const Vec scale = Vec((UintVec(shifted) + 127) << 23);
  return x < kLeastExponent ? Vec{} : scale * polynomial(rest, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
}

DRAGON_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

// ln(1 + e^x) = max(x, 0) + 2 atanh(s), with s = e^-|x| / (2 + e^-|x|) at most 1/3.
DRAGON_INLINE Vec softplus(Vec x) {
  const Vec small = exp(min(x, -x)), s = small / (2 + small);
  return max(x, Vec{}) + 2 * s * polynomial(s * s, 1, 1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11, 1. / 13);
}

struct Rotation {
  Vec cos, sin;
};

// Of an angle given in turns. The series are for half the angle, which is at most a quarter turn.
DRAGON_INLINE Rotation rotation(Vec turns) {
  const Vec half = 3.14159265f * (turns - nearest_integer(turns)), square = half * half;
  const Vec sin = half * polynomial(square, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800);
  const Vec cos = polynomial(square, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600);
  const Vec twice_sin = sin + sin;
  return {1 - twice_sin * sin, twice_sin * cos};
}

}  // namespace dragon
