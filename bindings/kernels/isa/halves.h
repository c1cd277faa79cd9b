// For the instruction sets that transpose whole words as quickly as half ones.
#pragma once

namespace pyllama {
namespace {

template <class Take>
inline void read_halves(Rows rows, size_t at, Take take) {
    Ints words[8];
    Floats low, high;
    read32(rows, at, words);
    unrolled<8>([&](auto i) { widen_halves(words[i], low, high), take(low), take(high); });
}

}  // namespace
}  // namespace pyllama
