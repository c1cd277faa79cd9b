// AVX2, with FMA and F16C. A file that includes it adds a `Dot`: dot_avx2.h or dot_avx_vnni.h.
#pragma once

#include <immintrin.h>

#include "common.h"

namespace pyllama {
namespace {

using Floats = __m256;
using Ints = __m256i;  // of 32 bits, or of four codes
constexpr int kLanes = 8, kRegisters = 16;

inline void prefetch(uintptr_t address) { _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T0); }

// Has it computed by now. A compiler would put off the end of a long sum, and spill all of its terms.
inline void settle(Floats &x) { __asm__ volatile("" : "+x"(x)); }
inline void settle(Ints &x) { __asm__("" : "+x"(x)); }

inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline Floats load(const float *from) { return _mm256_loadu_ps(from); }
inline Floats load_halves(const char *from) { return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(from))); }
inline Floats splat_half(const char *from) { return _mm256_cvtph_ps(_mm_set1_epi16(read_as<int16_t>(from))); }
inline void store(float *to, Floats x) { _mm256_storeu_ps(to, x); }
inline Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
inline Floats sub(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
inline Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
inline Floats div(Floats a, Floats b) { return _mm256_div_ps(a, b); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
// These two keep a NaN in `b`.
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline float first_of(Floats x) { return _mm256_cvtss_f32(x); }

inline Ints splat(int32_t x) { return _mm256_set1_epi32(x); }
// One signed byte for each lane.
inline Ints load_bytes(const char *from) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(from))); }
inline void store_bytes(int8_t *to, Ints x) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i *>(to), _mm_packs_epi16(shorts, shorts));
}
inline Ints add(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
inline Ints mul(Ints a, Ints b) { return _mm256_mullo_epi32(a, b); }
inline Ints max(Ints a, Ints b) { return _mm256_max_epi32(a, b); }
inline Ints masked(Ints x, int32_t mask) { return _mm256_and_si256(x, splat(mask)); }
inline Ints merged(Ints a, Ints b) { return _mm256_or_si256(a, b); }
inline Ints left(Ints x, int bits) { return _mm256_slli_epi32(x, bits); }
inline Ints right(Ints x, int bits) { return _mm256_srli_epi32(x, bits); }
inline Ints right_signed(Ints x, int bits) { return _mm256_srai_epi32(x, bits); }
// Replaces each byte by one of 16.
inline Ints lookup(const int8_t *table, Ints x) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i *>(table))), x);
}

inline Floats to_floats(Ints x) { return _mm256_cvtepi32_ps(x); }
inline Ints nearest(Floats x) { return _mm256_cvtps_epi32(x); }
inline Floats as_floats(Ints x) { return _mm256_castsi256_ps(x); }
inline Ints as_ints(Floats x) { return _mm256_castps_si256(x); }

template <class Combine>
inline Ints reduced(Ints x, Combine combine) {
    x = combine(x, _mm256_permute2x128_si256(x, x, 1));
    x = combine(x, _mm256_shuffle_epi32(x, 0xb1));
    return combine(x, _mm256_shuffle_epi32(x, 0x4e));
}
inline int32_t sum_of(Ints x) { return _mm256_cvtsi256_si32(reduced(x, [](Ints a, Ints b) { return add(a, b); })); }
inline int32_t max_of(Ints x) { return _mm256_cvtsi256_si32(reduced(x, [](Ints a, Ints b) { return max(a, b); })); }
inline float sum_of(Floats x) {
    return first_of(as_floats(reduced(as_ints(x), [](Ints a, Ints b) { return as_ints(add(as_floats(a), as_floats(b))); })));
}
inline float max_of(Floats x) {
    return first_of(as_floats(reduced(as_ints(x), [](Ints a, Ints b) { return as_ints(max(as_floats(a), as_floats(b))); })));
}

// The two F16 values of each lane.
inline void widen_halves(Ints x, Floats &low, Floats &high) {
    static constexpr int8_t kOrder[] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    x = _mm256_shuffle_epi8(x, _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i *>(kOrder))));
    const __m128i first = _mm256_castsi256_si128(x), second = _mm256_extracti128_si256(x, 1);
    low = _mm256_cvtph_ps(_mm_unpacklo_epi64(first, second)), high = _mm256_cvtph_ps(_mm_unpackhi_epi64(first, second));
}

// Reads 16 bytes of each row. A lane of `words[i]` gets its row's word i.
inline void read16(Rows rows, size_t at, Ints *words) {
    const auto of = [&](int row) { return _mm_loadu_si128(reinterpret_cast<const __m128i *>(rows[row] + at)); };
    Ints in[4];
    unrolled<4>([&](auto i) { in[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(of(i)), of(4 + i), 1); });
    const Ints a = _mm256_unpacklo_epi32(in[0], in[1]), b = _mm256_unpackhi_epi32(in[0], in[1]);
    const Ints c = _mm256_unpacklo_epi32(in[2], in[3]), d = _mm256_unpackhi_epi32(in[2], in[3]);
    words[0] = _mm256_unpacklo_epi64(a, c), words[1] = _mm256_unpackhi_epi64(a, c);
    words[2] = _mm256_unpacklo_epi64(b, d), words[3] = _mm256_unpackhi_epi64(b, d);
}

inline void read32(Rows rows, size_t at, Ints *words) { read16(rows, at, words), read16(rows, at + 16, words + 4); }

// Reads 16 F16 values of each row, and calls `take` with each column in turn.
template <class Take>
inline void read_halves(Rows rows, size_t at, Take take) {
    Ints in[8], twos[8], fours[8], columns[8];
    unrolled<8>([&](auto i) { in[i] = _mm256_loadu_si256(reinterpret_cast<const Ints *>(rows[i] + at)); });
    unrolled<4>([&](auto i) {
        twos[i] = _mm256_unpacklo_epi16(in[2 * i], in[2 * i + 1]), twos[4 + i] = _mm256_unpackhi_epi16(in[2 * i], in[2 * i + 1]);
    });
    unrolled<4>([&](auto i) {
        const Ints a = twos[2 * i], b = twos[2 * i + 1];
        fours[i / 2 * 4 + i % 2] = _mm256_unpacklo_epi32(a, b), fours[i / 2 * 4 + i % 2 + 2] = _mm256_unpackhi_epi32(a, b);
    });
    unrolled<8>([&](auto i) {
        const Ints a = fours[i / 2 * 2], b = fours[i / 2 * 2 + 1];
        columns[i] = i % 2 ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b);
        take(_mm256_cvtph_ps(_mm256_castsi256_si128(columns[i])));
    });
    unrolled<8>([&](auto i) { take(_mm256_cvtph_ps(_mm256_extracti128_si256(columns[i], 1))); });
}

}  // namespace
}  // namespace pyllama
