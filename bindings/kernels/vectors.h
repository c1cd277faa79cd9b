// The widest vector of floats that this plugin is compiled for.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace pyllama {

#ifdef __AVX512DQ__
using Floats = __m512;
constexpr int kRegisters = 32;

inline Floats load(const float *from) { return _mm512_loadu_ps(from); }
inline Floats load(const uint16_t *halves) { return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i *>(halves))); }
inline Floats spread(float value) { return _mm512_set1_ps(value); }
inline Floats times(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
inline Floats times_plus(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline void store(float *to, Floats value) { _mm512_storeu_ps(to, value); }

// What each of four vectors adds up to.
inline __m128 totals_of(const Floats *four) {
    const Floats low = _mm512_add_ps(_mm512_unpacklo_ps(four[0], four[1]), _mm512_unpackhi_ps(four[0], four[1]));
    const Floats high = _mm512_add_ps(_mm512_unpacklo_ps(four[2], four[3]), _mm512_unpackhi_ps(four[2], four[3]));
    const Floats quarters = _mm512_add_ps(_mm512_shuffle_ps(low, high, 0x44), _mm512_shuffle_ps(low, high, 0xee));
    const __m256 halves = _mm256_add_ps(_mm512_castps512_ps256(quarters), _mm512_extractf32x8_ps(quarters, 1));
    return _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
}
#else
using Floats = __m256;
constexpr int kRegisters = 16;

inline Floats load(const float *from) { return _mm256_loadu_ps(from); }
inline Floats load(const uint16_t *halves) { return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(halves))); }
inline Floats spread(float value) { return _mm256_set1_ps(value); }
inline Floats times(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
inline Floats times_plus(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline void store(float *to, Floats value) { _mm256_storeu_ps(to, value); }

inline __m128 totals_of(const Floats *four) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(four[0], four[1]), _mm256_hadd_ps(four[2], four[3]));
    return _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
}
#endif

constexpr int kLanes = sizeof(Floats) / sizeof(float);

inline float sum_of(__m256 lanes) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

inline float max_of(__m256 lanes) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

}  // namespace pyllama
