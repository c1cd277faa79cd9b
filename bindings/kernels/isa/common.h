// What the headers of this folder share. Each gives the same few operations on one kind of vector, and
// formats/ and ops/ are written once, in those. A file of sets/ includes one and then the rest, so
// everything in them has internal linkage.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

// A function with all that it calls inlined, so that its vectors stay in registers.
#define PYLLAMA_KERNEL [[gnu::flatten, gnu::noinline]]

namespace pyllama {
namespace {

template <class Body, int... Index>
inline void unrolled(Body &&body, std::integer_sequence<int, Index...>) {
    (body(std::integral_constant<int, Index>{}), ...);
}

template <int Count, class Body>
inline void unrolled(Body &&body) {
    unrolled(body, std::make_integer_sequence<int, Count>{});
}

// Calls `body` with `count`, which is from 1 to `Most`, as a constant.
template <int Most, class Body>
inline void with_constant(int64_t count, Body &&body) {
    if constexpr (Most > 1) {
        if (count < Most) return with_constant<Most - 1>(count, body);
    }
    body(std::integral_constant<int, Most>{});
}

template <class T>
inline T read_as(const void *bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

// The codes of a NaN are anything, and its result is lost whatever this gives.
inline int32_t wrapped_product(int32_t a, int32_t b) { return int32_t(uint32_t(a) * uint32_t(b)); }

// The start of a row of a matrix, for each lane. They are too many for the registers, and but for
// `volatile` a compiler would keep them in vector ones.
using Rows = const char *const volatile *;

}  // namespace
}  // namespace pyllama
