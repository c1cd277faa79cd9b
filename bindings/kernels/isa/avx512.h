// AVX-512 with VNNI. avx2.h says what each operation does.
#pragma once

#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 finds fault with its own header
#include <immintrin.h>

#include "common.h"

namespace pyllama {
namespace {

using Floats = __m512;
using Ints = __m512i;
constexpr int kLanes = 16, kRegisters = 32;

inline void prefetch(uintptr_t address) { _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T0); }

inline void settle(Floats &x) { __asm__ volatile("" : "+v"(x)); }
inline void settle(Ints &x) { __asm__("" : "+v"(x)); }

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Floats load(const float *from) { return _mm512_loadu_ps(from); }
inline Floats load_halves(const char *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i *>(from))); }
inline Floats splat_half(const char *from) { return _mm512_cvtph_ps(_mm256_set1_epi16(read_as<int16_t>(from))); }
inline void store(float *to, Floats x) { _mm512_storeu_ps(to, x); }
inline Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
inline Floats sub(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
inline Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
inline Floats div(Floats a, Floats b) { return _mm512_div_ps(a, b); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
inline float max_of(Floats x) { return _mm512_reduce_max_ps(x); }
inline float first_of(Floats x) { return _mm512_cvtss_f32(x); }

inline Ints splat(int32_t x) { return _mm512_set1_epi32(x); }
inline Ints load_bytes(const char *from) { return _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i *>(from))); }
inline void store_bytes(int8_t *to, Ints x) { _mm_storeu_si128(reinterpret_cast<__m128i *>(to), _mm512_cvtepi32_epi8(x)); }
inline Ints add(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
inline Ints mul(Ints a, Ints b) { return _mm512_mullo_epi32(a, b); }
inline Ints max(Ints a, Ints b) { return _mm512_max_epi32(a, b); }
inline Ints masked(Ints x, int32_t mask) { return _mm512_and_si512(x, splat(mask)); }
inline Ints merged(Ints a, Ints b) { return _mm512_or_si512(a, b); }
inline Ints left(Ints x, int bits) { return _mm512_slli_epi32(x, bits); }
inline Ints right(Ints x, int bits) { return _mm512_srli_epi32(x, bits); }
inline Ints right_signed(Ints x, int bits) { return _mm512_srai_epi32(x, bits); }
inline int32_t sum_of(Ints x) {  // GCC's own reduction ends in a signed sum, which must not wrap
    const __m256i half = _mm256_add_epi32(_mm512_castsi512_si256(x), _mm512_extracti64x4_epi64(x, 1));
    __m128i sums = _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xB1)));
}
inline int32_t max_of(Ints x) { return _mm512_reduce_max_epi32(x); }
inline Ints lookup(const int8_t *table, Ints x) {
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i *>(table))), x);
}

inline Floats to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
inline Ints nearest(Floats x) { return _mm512_cvtps_epi32(x); }
inline Floats as_floats(Ints x) { return _mm512_castsi512_ps(x); }
inline Ints as_ints(Floats x) { return _mm512_castps_si512(x); }

inline void widen_halves(Ints x, Floats &low, Floats &high) {
    alignas(64) static constexpr int16_t kOrder[] = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                                     1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    x = _mm512_permutexvar_epi16(_mm512_load_si512(kOrder), x);
    low = _mm512_cvtph_ps(_mm512_castsi512_si256(x)), high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(x, 1));
}

// In each quarter, as a 4 by 4 matrix.
inline void transpose(const Ints *in, Ints *out) {
    const Ints a = _mm512_unpacklo_epi32(in[0], in[1]), b = _mm512_unpackhi_epi32(in[0], in[1]);
    const Ints c = _mm512_unpacklo_epi32(in[2], in[3]), d = _mm512_unpackhi_epi32(in[2], in[3]);
    out[0] = _mm512_unpacklo_epi64(a, c), out[1] = _mm512_unpackhi_epi64(a, c);
    out[2] = _mm512_unpacklo_epi64(b, d), out[3] = _mm512_unpackhi_epi64(b, d);
}

inline void read16(Rows rows, size_t at, Ints *words) {
    const auto of = [&](int row) { return _mm_loadu_si128(reinterpret_cast<const __m128i *>(rows[row] + at)); };
    Ints in[4];
    unrolled<4>([&](auto i) {
        in[i] = _mm512_castsi256_si512(_mm256_inserti128_si256(_mm256_castsi128_si256(of(i)), of(4 + i), 1));
        in[i] = _mm512_inserti32x4(_mm512_inserti32x4(in[i], of(8 + i), 2), of(12 + i), 3);
    });
    transpose(in, words);
}

inline void read32(Rows rows, size_t at, Ints *words) {
    const auto of = [&](int row) { return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(rows[row] + at)); };
    Ints first[4], second[4];
    unrolled<4>([&](auto i) {
        const Ints a = _mm512_inserti64x4(_mm512_castsi256_si512(of(i)), of(4 + i), 1);
        const Ints b = _mm512_inserti64x4(_mm512_castsi256_si512(of(8 + i)), of(12 + i), 1);
        first[i] = _mm512_shuffle_i32x4(a, b, 0x88), second[i] = _mm512_shuffle_i32x4(a, b, 0xdd);
    });
    transpose(first, words), transpose(second, words + 4);
}

// The instruction takes unsigned codes, so signed ones are raised by 128.
template <bool IsSigned>
struct Dot {
    static constexpr int kByteGroup = 32;

    static Ints extents(Floats inputs) { return masked(as_ints(inputs), INT32_MAX); }
    static int32_t start(Ints inputs, int zero) { return wrapped_product(IsSigned ? -128 : -zero, sum_of(inputs)); }
    static Ints ready(Ints codes) { return IsSigned ? _mm512_xor_si512(codes, _mm512_set1_epi8(-128)) : codes; }
    static Ints step(Ints sum, Ints codes, Ints inputs) { return _mm512_dpbusd_epi32(sum, codes, inputs); }
    static Floats finish(Ints sum) { return to_floats(sum); }
};

template <bool IsSigned>
inline Ints step_once(Ints sum, Ints codes, const int8_t *inputs) {  // GCC would make two instructions of it
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(*reinterpret_cast<const int8_t(*)[4]>(inputs)));
    return sum;
}

}  // namespace
}  // namespace pyllama

#include "halves.h"
