// Products of bytes. AVX-512 builds use the AVX2 instructions.
#pragma once

#include "dragon_ms/native/simd.h"

namespace dragon {

#ifdef __AVX2__
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

typedef int8_t Bytes __attribute__((vector_size(kBytes)));
typedef int16_t Shorts __attribute__((vector_size(kBytes)));
typedef int32_t Words __attribute__((vector_size(kBytes)));

// Bytes past `count` load as zero.
DRAGON_INLINE Bytes load_bytes(const void* from, Index count = kBytes) {
  if (count >= kBytes) {
    Bytes whole;
    std::memcpy(&whole, from, kBytes);
    return whole;
  }
  Bytes part{};
  std::memcpy(&part, from, count);
  return part;
}

DRAGON_INLINE Shorts even_bytes(Bytes bytes) { return (Shorts(bytes) << 8) >> 8; }
DRAGON_INLINE Shorts odd_bytes(Bytes bytes) { return Shorts(bytes) >> 8; }

// pair_products(a, b): each lane is the sum of two neighbouring bytes' products. No byte may be -128.
// positive_pair_products is the same, and faster, where no byte of `a` is negative.
// add_pairs(a): each lane is the sum of two neighbouring shorts.
#ifdef __AVX2__

DRAGON_INLINE Shorts positive_pair_products(Bytes a, Bytes b) {
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
DRAGON_INLINE Shorts pair_products(Bytes a, Bytes b) {
  return positive_pair_products(Bytes(_mm256_abs_epi8(__m256i(a))), Bytes(_mm256_sign_epi8(__m256i(b), __m256i(a))));
}
DRAGON_INLINE Words add_pairs(Shorts a) { return Words(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi16(1))); }

#else

DRAGON_INLINE Shorts pair_products(Bytes a, Bytes b) {
  return even_bytes(a) * even_bytes(b) + odd_bytes(a) * odd_bytes(b);
}
DRAGON_INLINE Shorts positive_pair_products(Bytes a, Bytes b) { return pair_products(a, b); }
DRAGON_INLINE Words add_pairs(Shorts a) { return ((Words(a) << 16) >> 16) + (Words(a) >> 16); }

#endif

DRAGON_INLINE int32_t sum_words(Words words) {
#ifdef __AVX2__
  __m128i sums = _mm_add_epi32(_mm256_castsi256_si128(__m256i(words)), _mm256_extracti128_si256(__m256i(words), 1));
  sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4E));
  return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xB1)));
#else
  return words[0] + words[1] + words[2] + words[3];
#endif
}

}  // namespace dragon
