// NEON with the dot product. avx2.h says what each operation does.
#pragma once

#include <arm_neon.h>

#include "common.h"

namespace pyllama {
namespace {

using Floats = float32x4_t;
using Ints = int32x4_t;
constexpr int kLanes = 4, kRegisters = 32;

inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const char *>(address), 0, 2); }

inline void settle(Floats &x) { __asm__ volatile("" : "+w"(x)); }
inline void settle(Ints &x) { __asm__("" : "+w"(x)); }

inline Floats splat(float x) { return vdupq_n_f32(x); }
inline Floats load(const float *from) { return vld1q_f32(from); }
inline Floats load_halves(const char *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const uint8_t *>(from)))); }
inline Floats splat_half(const char *from) { return vcvt_f32_f16(vreinterpret_f16_s16(vdup_n_s16(read_as<int16_t>(from)))); }
inline void store(float *to, Floats x) { vst1q_f32(to, x); }
inline Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
inline Floats sub(Floats a, Floats b) { return vsubq_f32(a, b); }
inline Floats mul(Floats a, Floats b) { return vmulq_f32(a, b); }
inline Floats div(Floats a, Floats b) { return vdivq_f32(a, b); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
inline float sum_of(Floats x) { return vaddvq_f32(x); }
inline float max_of(Floats x) { return vmaxvq_f32(x); }
inline float first_of(Floats x) { return vgetq_lane_f32(x, 0); }

inline Ints splat(int32_t x) { return vdupq_n_s32(x); }
inline Ints load_bytes(const char *from) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read_as<uint32_t>(from))))); }
inline void store_bytes(int8_t *to, Ints x) {
    const int16x4_t shorts = vmovn_s32(x);
    const int32_t bytes = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
    std::memcpy(to, &bytes, sizeof bytes);
}
inline Ints add(Ints a, Ints b) { return vaddq_s32(a, b); }
inline Ints mul(Ints a, Ints b) { return vmulq_s32(a, b); }
inline Ints max(Ints a, Ints b) { return vmaxq_s32(a, b); }
inline Ints masked(Ints x, int32_t mask) { return vandq_s32(x, splat(mask)); }
inline Ints merged(Ints a, Ints b) { return vorrq_s32(a, b); }
inline Ints left(Ints x, int bits) { return vshlq_s32(x, splat(bits)); }
inline Ints right(Ints x, int bits) { return vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(x), splat(-bits))); }
inline Ints right_signed(Ints x, int bits) { return vshlq_s32(x, splat(-bits)); }
inline int32_t sum_of(Ints x) { return vaddvq_s32(x); }
inline int32_t max_of(Ints x) { return vmaxvq_s32(x); }
inline Ints lookup(const int8_t *table, Ints x) { return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(x))); }

inline Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }
inline Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }
inline Floats as_floats(Ints x) { return vreinterpretq_f32_s32(x); }
inline Ints as_ints(Floats x) { return vreinterpretq_s32_f32(x); }

inline void widen_halves(Ints x, Floats &low, Floats &high) {
    low = vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(x))), high = vcvt_f32_f16(vreinterpret_f16_s16(vshrn_n_s32(x, 16)));
}

inline void read16(Rows rows, size_t at, Ints *words) {
    const auto of = [&](int row) { return vreinterpretq_s32_u8(vld1q_u8(reinterpret_cast<const uint8_t *>(rows[row] + at))); };
    const int32x4x2_t even = vzipq_s32(of(0), of(2)), odd = vzipq_s32(of(1), of(3));
    words[0] = vzip1q_s32(even.val[0], odd.val[0]), words[1] = vzip2q_s32(even.val[0], odd.val[0]);
    words[2] = vzip1q_s32(even.val[1], odd.val[1]), words[3] = vzip2q_s32(even.val[1], odd.val[1]);
}

inline void read32(Rows rows, size_t at, Ints *words) { read16(rows, at, words), read16(rows, at + 16, words + 4); }

// The instruction takes signed codes, and no unsigned one reaches 128.
template <bool IsSigned>
struct Dot {
    static constexpr int kByteGroup = 32;

    static Ints extents(Floats inputs) { return masked(as_ints(inputs), INT32_MAX); }
    static int32_t start(Ints inputs, int zero) { return wrapped_product(-zero, sum_of(inputs)); }
    static Ints ready(Ints codes) { return codes; }
    static Ints step(Ints sum, Ints codes, Ints inputs) { return vdotq_s32(sum, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(inputs)); }
    static Floats finish(Ints sum) { return to_floats(sum); }
};

template <bool IsSigned>
inline Ints step_once(Ints sum, Ints codes, const int8_t *inputs) { return Dot<IsSigned>::step(sum, codes, splat(read_as<int32_t>(inputs))); }

}  // namespace
}  // namespace pyllama

#include "halves.h"
