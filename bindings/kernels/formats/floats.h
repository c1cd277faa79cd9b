// Formats read as floats. `turn(rows, at, take)` calls `take(column)` for each column of a block, with
// a lane for each row.
#pragma once

#include "format.h"

namespace pyllama {
namespace {

struct F32 {
    static constexpr int kColumns = 8, kBytes = 32;

    template <class Take>
    static void turn(Rows rows, size_t at, Take take) {
        Ints words[8];
        read32(rows, at, words);
        unrolled<8>([&](auto i) { take(as_floats(words[i])); });
    }
};

struct F16 {
    static constexpr int kColumns = 16, kBytes = 32;

    template <class Take>
    static void turn(Rows rows, size_t at, Take take) { read_halves(rows, at, take); }
};

struct BF16 {
    static constexpr int kColumns = 16, kBytes = 32;

    template <class Take>
    static void turn(Rows rows, size_t at, Take take) {
        Ints words[8];
        read32(rows, at, words);
        unrolled<8>([&](auto i) { take(as_floats(left(words[i], 16))), take(as_floats(masked(words[i], ~0xffff))); });
    }
};

// For the cache's keys, which meet queries that are not rounded.
template <class Quantized>
struct Widened {
    static constexpr int kColumns = Quantized::kColumns, kBytes = Quantized::kBytes;

    template <class Take>
    static void turn(Rows rows, size_t at, Take take) {
        using Group = typename Quantized::Group;
        const auto widen = [&](auto codes, Floats scale, Floats offset) {
            const Floats zero = fma(scale, splat(-float(Quantized::kZero)), offset);
            unrolled<Group::kSize>([&](auto i) { take(fma(signed_byte_of(codes(i / 4), i % 4), scale, zero)); });
        };
        Quantized::unpack(rows, at, widen);
    }
};

}  // namespace
}  // namespace pyllama
