// The formats whose four bits choose from a table.
#pragma once

#include "format.h"

namespace pyllama {
namespace {

constexpr int8_t kNonLinear[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct IQ4_NL : Format<32, 18, Signed32> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints choices[4];
        read16(rows, at + 2, choices);
        take([&](int i) { return lookup(kNonLinear, nibbles(choices, i)); }, leading_half(rows, at), Floats{});
    }
};

struct IQ4_XS : Format<256, 136, Signed32> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints head[4], choices[8];
        read16(rows, at, head);
        const Floats unit = half_of(head[0], 0);
        for (int pair = 0; pair < 4; ++pair) {
            read32(rows, at + 8 + 32 * pair, choices);
            unrolled<2>([&](auto half) {
                const int group = 2 * pair + half;
                const Ints scale = merged(masked(right(head[1], 4 * group), 15), masked(right(head[0], 12 + 2 * group), 48));
                const auto codes = [&](int i) { return lookup(kNonLinear, nibbles(choices + 4 * half, i)); };
                take(codes, mul(unit, to_floats(add(scale, splat(-32)))), Floats{});
            });
        }
    }
};

struct MXFP4 : Format<32, 17, Plain32, 12> {
    static constexpr int8_t kDoubled[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints head[4], choices[4];
        read16(rows, at, head), read16(rows, at + 1, choices);
        const Floats power = as_floats(left(masked(head[0], 0xff), 23));
        take([&](int i) { return lookup(kDoubled, nibbles(choices, i)); }, mul(power, splat(0.5f)), Floats{});
    }
};

}  // namespace
}  // namespace pyllama
