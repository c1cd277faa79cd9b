// The formats with 256 columns in a block, whose groups' scales are small multiples of one F16.
#pragma once

#include "format.h"

namespace pyllama {
namespace {

struct Q2_K : Format<256, 84, Offset16> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints scales[4], tail[4], low[8];
        read16(rows, at, scales), read16(rows, at + 68, tail);
        const Floats unit = half_of(tail[3], 0), offset_unit = negated(half_of(tail[3], 1));
        for (int half = 0; half < 2; ++half) {
            read32(rows, at + 16 + 32 * half, low);
            unrolled<8>([&](auto group) {
                const Ints both = right(scales[2 * half + group / 4], group % 4 * 8);
                const auto codes = [&](int i) { return field(low[group % 2 * 4 + i], group / 2 * 2, 2); };
                take(codes, mul(unit, to_floats(masked(both, 15))), mul(offset_unit, to_floats(masked(right(both, 4), 15))));
            });
        }
    }
};

struct Q3_K : Format<256, 110, Plain16, 4> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints packed[4], tail[4], scales[4], high[8], low[8];
        read16(rows, at + 92, packed), read16(rows, at + 94, tail), read32(rows, at, high);
        unrolled<4>([&](auto i) { scales[i] = merged(field(packed[1 + i % 2], i / 2 * 4, 4), field(packed[3], 2 * i, 2, 4)); });
        const Floats unit = half_of(tail[3], 1);
        for (int half = 0; half < 2; ++half) {
            read32(rows, at + 32 + 32 * half, low);
            unrolled<8>([&](auto group) {
                const auto codes = [&](int i) {
                    const int word = group % 2 * 4 + i;
                    return merged(field(low[word], group / 2 * 2, 2), field(high[word], group / 2, 1, 2));
                };
                take(codes, mul(unit, sub(byte_of(scales[2 * half + group / 4], group % 4), splat(32.0f))), Floats{});
            });
            unrolled<8>([&](auto i) { high[i] = right(high[i], 4); });
        }
    }
};

// The 16 bytes that begin a block of Q4_K or Q5_K.
class SixBitScales {
  public:
    SixBitScales(Rows rows, size_t at) {
        Ints head[4];
        read16(rows, at, head);
        unit = half_of(head[0], 0), offset_unit = negated(half_of(head[0], 1));
        scales[0] = field(head[1], 0, 6), scales[1] = merged(field(head[3], 0, 4), field(head[1], 6, 2, 4));
        offsets[0] = field(head[2], 0, 6), offsets[1] = merged(field(head[3], 4, 4), field(head[2], 6, 2, 4));
    }

    Floats scale(int half, int group) const { return mul(unit, byte_of(scales[half], group)); }
    Floats offset(int half, int group) const { return mul(offset_unit, byte_of(offsets[half], group)); }

  private:
    Floats unit, offset_unit;
    Ints scales[2], offsets[2];
};

struct Q4_K : Format<256, 144, Offset32> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        const SixBitScales head(rows, at);
        for (int half = 0; half < 2; ++half) {
            Ints low[8];
            unrolled<4>([&](auto group) {
                if (group % 2 == 0) read32(rows, at + 16 + 64 * half + 16 * group, low);
                take([&](int i) { return field(low[i], group % 2 * 4, 4); }, head.scale(half, group), head.offset(half, group));
            });
        }
    }
};

// Its codes are centred, to keep their sums within 16 bits.
struct Q5_K : Format<256, 176, CentredOffset32, 16> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        const SixBitScales head(rows, at);
        Ints high[8], low[8];
        read32(rows, at + 16, high);
        for (int half = 0; half < 2; ++half) {
            unrolled<4>([&](auto group) {
                if (group % 2 == 0) read32(rows, at + 48 + 64 * half + 16 * group, low);
                const Floats scale = head.scale(half, group);
                const auto codes = [&](int i) { return merged(field(low[i], group % 2 * 4, 4), field(high[i], group, 1, 4)); };
                take(codes, scale, fma(scale, splat(float(kZero)), head.offset(half, group)));
            });
            unrolled<8>([&](auto i) { high[i] = right(high[i], 4); });
        }
    }
};

struct Q6_K : Format<256, 210, Plain16, 32> {
    template <class Take>
    static void unpack(Rows rows, size_t at, Take &take) {
        Ints scales[4], tail[4], low[16], high[8];
        read16(rows, at + 192, scales), read16(rows, at + 194, tail);
        const Floats unit = half_of(tail[3], 1);
        for (int half = 0; half < 2; ++half) {
            read32(rows, at + 128 + 32 * half, high);
            unrolled<8>([&](auto group) {
                if (group == 0 || group == 2) read32(rows, at + 64 * half + 16 * group, low + 4 * group);
                const auto codes = [&](int i) {
                    return merged(field(low[group % 4 * 4 + i], group / 4 * 4, 4), field(high[group % 2 * 4 + i], group / 2 * 2, 2, 4));
                };
                take(codes, mul(unit, signed_byte_of(scales[2 * half + group / 4], group % 4)), Floats{});
            });
        }
    }
};

}  // namespace
}  // namespace pyllama
