// The formats with 32 columns in a block.
#pragma once

#include "format.h"

namespace pyllama {
namespace {

// Moves four bits to bit 4 of four bytes.
inline Ints fifth_bits(Ints word, int from) { return masked(mul(masked(right(word, from), 15), splat(0x02040810)), 0x10101010); }

struct Q4_0 : Format<32, 18, Plain32, 8> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints low[4];
        read16(rows, at + 2, low);
        take([&](int i) { return nibbles(low, i); }, leading_half(rows, at), Floats{});
    }
};

struct Q4_1 : Format<32, 20, Offset32> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints head[4], low[4];
        read16(rows, at, head), read16(rows, at + 4, low);
        take([&](int i) { return nibbles(low, i); }, half_of(head[0], 0), half_of(head[0], 1));
    }
};

struct Q5_0 : Format<32, 22, Plain32, 16> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints head[4], low[4];
        read16(rows, at, head), read16(rows, at + 6, low);
        const auto codes = [&](int i) { return merged(nibbles(low, i), fifth_bits(head[i / 4], (16 + 4 * i) % 32)); };
        take(codes, half_of(head[0], 0), Floats{});
    }
};

// Its codes are centred, as those of Q5_K are, to keep their sums within 16 bits.
struct Q5_1 : Format<32, 24, CentredOffset32, 16> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints head[4], low[4];
        read16(rows, at, head), read16(rows, at + 8, low);
        const Floats scale = half_of(head[0], 0);
        const auto codes = [&](int i) { return merged(nibbles(low, i), fifth_bits(head[1], 4 * i)); };
        take(codes, scale, fma(scale, splat(float(kZero)), half_of(head[0], 1)));
    }
};

struct Q8_0 : Format<32, 34, GroupKind<Dot<true>::kByteGroup, true, false>> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints codes[8];
        read32(rows, at + 2, codes);
        const Floats scale = leading_half(rows, at);
        unrolled<kColumns / Group::kSize>([&](auto group) { take([&](int i) { return codes[group * Group::kWords + i]; }, scale, Floats{}); });
    }
};

}  // namespace
}  // namespace pyllama
