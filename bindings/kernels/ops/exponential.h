#pragma once

namespace pyllama {
namespace {

constexpr float kLog2E = 1.44269504f;

// 2 to the power x, for x up to 127, within 3e-7. It is exactly 0 from -127 down, and keeps a NaN.
inline Floats exp2(Floats x) {
    x = max(splat(-127.0f), x);
    // Adding this rounds x, and leaves it in the low bits as a float's exponent is stored.
    const Floats rounder = splat(0x1.8p23f + 127), shifted = add(x, rounder), fraction = sub(x, sub(shifted, rounder));
    Floats power = splat(1.3264727e-3f);
    for (const float term : {9.6715129e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.0f}) power = fma(power, fraction, splat(term));
    return mul(power, as_floats(left(as_ints(shifted), 23)));
}

inline float exp2(float x) { return first_of(exp2(splat(x))); }

// tanh(x), given 2x / ln 2.
inline Floats scaled_tanh(Floats x) {
    const Floats one = splat(1.0f), power = exp2(min(splat(64.0f), x));
    return div(sub(power, one), add(power, one));
}

}  // namespace
}  // namespace pyllama
