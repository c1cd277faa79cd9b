// As dot_avx2.h, for processors that have VNNI on 256 bits.
#pragma once

#include "avx2.h"

namespace pyllama {
namespace {

// The instruction takes unsigned codes, so signed ones are raised by 128.
template <bool IsSigned>
struct Dot {
    static constexpr int kByteGroup = 32;

    static Ints extents(Floats inputs) { return masked(as_ints(inputs), INT32_MAX); }
    static int32_t start(Ints inputs, int zero) { return wrapped_product(IsSigned ? -128 : -zero, sum_of(inputs)); }
    static Ints ready(Ints codes) { return IsSigned ? _mm256_xor_si256(codes, _mm256_set1_epi8(-128)) : codes; }
    static Ints step(Ints sum, Ints codes, Ints inputs) { return _mm256_dpbusd_avx_epi32(sum, codes, inputs); }
    static Floats finish(Ints sum) { return to_floats(sum); }
};

template <bool IsSigned>
inline Ints step_once(Ints sum, Ints codes, const int8_t *inputs) { return Dot<IsSigned>::step(sum, codes, splat(read_as<int32_t>(inputs))); }

}  // namespace
}  // namespace pyllama
