// The exact sum of a group's products, (code - zero) * input, four at a time in each lane.
//
// Inputs are rounded so that their largest `extents` become 127. A sum begins from `start`, which is given
// the group's inputs summed by lane. Codes go through `ready` once, and each `step` takes four.
#pragma once

#include "avx2.h"

namespace pyllama {
namespace {

template <bool IsSigned>
struct Dot;

// Sums are two of 16 bits, which may wrap on the way: every format's groups end within that range.
template <>
struct Dot<false> {
    static Ints extents(Floats inputs) { return masked(as_ints(inputs), INT32_MAX); }
    static int32_t start(Ints inputs, int zero) {
        __m128i sums = _mm_add_epi32(_mm256_castsi256_si128(inputs), _mm256_extracti128_si256(inputs, 1));
        sums = _mm_hadd_epi32(sums, sums);
        return _mm_cvtsi128_si32(_mm_mullo_epi16(_mm_packs_epi32(sums, sums), _mm_set1_epi16(short(-zero))));
    }
    static Ints ready(Ints codes) { return codes; }
    static Ints step(Ints sum, Ints codes, Ints inputs) {
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, inputs));
        return settle(sum), sum;
    }
    static Floats finish(Ints sum) { return to_floats(_mm256_madd_epi16(sum, _mm256_set1_epi16(1))); }
};

// Whole bytes would saturate the instruction, unless the sum of each pair of inputs is within 128 too.
// That costs the inputs a third of a bit, which only weights of 8 bits feel. Their smaller groups win it back.
template <>
struct Dot<true> {
    static constexpr int kByteGroup = 16;

    static Ints extents(Floats inputs) {
        const Floats pairs = add(inputs, _mm256_permute_ps(inputs, 0xb1));
        return max(Dot<false>::extents(inputs), Dot<false>::extents(pairs));
    }
    static int32_t start(Ints inputs, int) { return wrapped_product(-128, sum_of(inputs)); }
    static Ints ready(Ints codes) { return _mm256_xor_si256(codes, _mm256_set1_epi8(-128)); }
    static Ints step(Ints sum, Ints codes, Ints inputs) {
        sum = add(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(codes, inputs), _mm256_set1_epi16(1)));
        return settle(sum), sum;
    }
    static Floats finish(Ints sum) { return to_floats(sum); }
};

// A step with four inputs that no other vector of codes will meet.
template <bool IsSigned>
inline Ints step_once(Ints sum, Ints codes, const int8_t *inputs) { return Dot<IsSigned>::step(sum, codes, splat(read_as<int32_t>(inputs))); }

}  // namespace
}  // namespace pyllama
