// A quantized format reads one block from each of `kLanes` rows, where they lie in the model's file.
//
// `unpack(rows, at, take)` calls `take(codes, scale, offset)` for each of the block's groups in turn.
// `codes(i)` has, in each lane, the codes of that row's columns 4i to 4i + 3 of the group. A weight is
// scale * (code - kZero) + offset.
#pragma once

namespace pyllama {
namespace {

// All that a product needs to know of a format, once it is unpacked.
template <int Size, bool IsSigned, bool HasOffset, bool IsCentred = !HasOffset>
struct GroupKind {
    static constexpr int kSize = Size, kWords = Size / 4;
    static constexpr bool kIsSigned = IsSigned, kHasOffset = HasOffset;
    static constexpr bool kIsCentred = IsCentred;  // some weights lie below the offset
};

using Plain16 = GroupKind<16, false, false>;
using Plain32 = GroupKind<32, false, false>;
using Offset16 = GroupKind<16, false, true>;
using Offset32 = GroupKind<32, false, true>;
using CentredOffset32 = GroupKind<32, false, true, true>;
using Signed32 = GroupKind<32, true, false>;

template <int Columns, int Bytes, class Kind, int Zero = 0>
struct Format {
    static constexpr int kColumns = Columns, kBytes = Bytes, kZero = Zero;
    using Group = Kind;
    static_assert(Kind::kIsCentred == (Zero || Kind::kIsSigned));
};

// The `width` bits at `from` in each byte, moved to `to`.
inline Ints field(Ints bytes, int from, int width, int to = 0) {
    return masked(from >= to ? right(bytes, from - to) : left(bytes, to - from), ((1 << width) - 1) * 0x01010101 << to);
}

// Of 16 bytes that hold columns 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
inline Ints nibbles(const Ints *words, int i) { return field(words[i % 4], i / 4 * 4, 4); }

inline Floats byte_of(Ints word, int index) { return to_floats(masked(right(word, 8 * index), 0xff)); }
inline Floats signed_byte_of(Ints word, int index) { return to_floats(right_signed(left(word, 24 - 8 * index), 24)); }

inline Floats half_of(Ints word, int index) {
    Floats halves[2];
    widen_halves(word, halves[0], halves[1]);
    return halves[index];
}

inline Floats negated(Floats x) { return sub(splat(0.0f), x); }

// The F16 that begins a block.
inline Floats leading_half(Rows rows, size_t at) {
    Ints head[4];
    read16(rows, at, head);
    return half_of(head[0], 0);
}

}  // namespace
}  // namespace pyllama
