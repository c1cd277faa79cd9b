// Reads quantized weights, 16 rows at a time, so that each lane of a vector is a row.
//
// A format's `read` takes one block of each row. It gives `sink.add` the integers of two columns at a
// time, as 16-bit halves: of every four columns, the first and third, then the second and fourth.
// After each group of columns it calls `sink.scale`: a weight is scale * integer - offset.
#pragma once

#include "kernels.h"

#ifdef PYLLAMA_VNNI
#define UNROLLED _Pragma("GCC unroll 32")

namespace pyllama {

using Words = __m512i;

struct Rows {
    const char *first;
    size_t stride;

    // The 16 bytes at `offset` in each row.
    void read16(size_t offset, Words *out) const {
        Words in[4];
        UNROLLED for (int i = 0; i < 4; ++i) {
            in[i] = _mm512_castsi128_si512(at16(i, offset));
            in[i] = _mm512_inserti32x4(in[i], at16(i + 4, offset), 1);
            in[i] = _mm512_inserti32x4(in[i], at16(i + 8, offset), 2);
            in[i] = _mm512_inserti32x4(in[i], at16(i + 12, offset), 3);
        }
        transpose(in, out);
    }

    void read32(size_t offset, Words *out) const {
        Words in[8], turned[8];
        UNROLLED for (int i = 0; i < 8; ++i) {
            const int row = i / 4 * 8 + i % 4;
            in[i] = _mm512_inserti64x4(_mm512_castsi256_si512(at32(row, offset)), at32(row + 4, offset), 1);
        }
        transpose(in, turned);
        transpose(in + 4, turned + 4);
        UNROLLED for (int i = 0; i < 4; ++i) {
            out[i] = _mm512_shuffle_i32x4(turned[i], turned[i + 4], 0x88);
            out[i + 4] = _mm512_shuffle_i32x4(turned[i], turned[i + 4], 0xdd);
        }
    }

    __m128i at16(int row, size_t offset) const { return _mm_loadu_si128(reinterpret_cast<const __m128i *>(first + row * stride + offset)); }
    __m256i at32(int row, size_t offset) const { return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(first + row * stride + offset)); }

    // Four words by four, in each quarter of the vectors.
    static void transpose(const Words *in, Words *out) {
        const Words low[] = {_mm512_unpacklo_epi32(in[0], in[1]), _mm512_unpacklo_epi32(in[2], in[3])};
        const Words high[] = {_mm512_unpackhi_epi32(in[0], in[1]), _mm512_unpackhi_epi32(in[2], in[3])};
        out[0] = _mm512_unpacklo_epi64(low[0], low[1]), out[1] = _mm512_unpackhi_epi64(low[0], low[1]);
        out[2] = _mm512_unpacklo_epi64(high[0], high[1]), out[3] = _mm512_unpackhi_epi64(high[0], high[1]);
    }
};

inline Floats low_half(Words words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words)); }
inline Floats high_half(Words words) { return low_half(_mm512_srli_epi32(words, 16)); }
inline Words bits(Words words, int first, int count) {
    return _mm512_and_si512(_mm512_srli_epi16(words, first), _mm512_set1_epi16((1 << count) - 1));
}
inline Floats signed_byte(Words words, int index) {
    return _mm512_cvtepi32_ps(_mm512_srai_epi32(_mm512_slli_epi32(words, 24 - 8 * index), 24));
}

struct Q8_0 {
    static constexpr int kColumns = 32, kBytes = 34, kGroup = 32;
    static constexpr bool kHasOffset = false;

    template <class Sink>
    static void read(Rows rows, Sink &sink) {
        Words head[4], values[8];
        rows.read32(2, values);
        UNROLLED for (Words four : values) {
            sink.add(_mm512_srai_epi16(_mm512_slli_epi16(four, 8), 8));
            sink.add(_mm512_srai_epi16(four, 8));
        }
        rows.read16(0, head);
        sink.scale(low_half(head[0]), spread(0));
    }
};

struct Q4_K {
    static constexpr int kColumns = 256, kBytes = 144, kGroup = 32;
    static constexpr bool kHasOffset = true;

    template <class Sink>
    static void read(Rows rows, Sink &sink) {
        Words head[4], values[8];
        rows.read16(0, head);
        // Eight scales and eight offsets of six bits: the last four of each are split over two bytes.
        const auto masked = [](Words words, int shift, char mask) {
            return _mm512_and_si512(_mm512_srli_epi32(words, shift), _mm512_set1_epi8(mask));
        };
        const Words scales[] = {masked(head[1], 0, 63), _mm512_or_si512(masked(head[3], 0, 15), masked(head[1], 2, 48))};
        const Words offsets[] = {masked(head[2], 0, 63), _mm512_or_si512(masked(head[3], 4, 15), masked(head[2], 2, 48))};
        const Floats scale = low_half(head[0]), offset = high_half(head[0]);
        for (int group = 0; group < 8; group += 2) {
            rows.read32(16 + 16 * group, values);
            UNROLLED for (int i = 0; i < 2; ++i) {
                UNROLLED for (Words four : values) sink.add(bits(four, 4 * i, 4)), sink.add(bits(four, 8 + 4 * i, 4));
                sink.scale(times(scale, signed_byte(scales[group / 4], group % 4 + i)),
                           times(offset, signed_byte(offsets[group / 4], group % 4 + i)));
            }
        }
    }
};

struct Q6_K {
    static constexpr int kColumns = 256, kBytes = 210, kGroup = 16;
    static constexpr bool kHasOffset = false;

    template <class Sink>
    static void read(Rows rows, Sink &sink) {
        Words scales[4], tail[4], low[16], high[8];
        rows.read16(192, scales);
        rows.read16(194, tail);
        const Floats scale = high_half(tail[3]);
        for (int half = 0; half < 2; ++half) {
            rows.read32(64 * half, low);
            rows.read32(64 * half + 32, low + 8);
            rows.read32(128 + 32 * half, high);
            for (int group = 0; group < 8; ++group) {
                UNROLLED for (int i = 0; i < 4; ++i) {
                    const Words nibbles = _mm512_srli_epi16(low[group % 4 * 4 + i], group / 4 * 4);
                    const Words tops = _mm512_slli_epi16(_mm512_srli_epi16(high[group % 2 * 4 + i], group / 2 * 2), 4);
                    const Words four = _mm512_ternarylogic_epi32(_mm512_set1_epi8(15), nibbles, tops, 0xca);  // a ? b : c
                    sink.add(_mm512_sub_epi16(bits(four, 0, 6), _mm512_set1_epi16(32)));
                    sink.add(_mm512_sub_epi16(bits(four, 8, 6), _mm512_set1_epi16(32)));
                }
                sink.scale(times(scale, signed_byte(scales[2 * half + group / 4], group % 4)), spread(0));
            }
        }
    }
};

}  // namespace pyllama
#endif
