// The product of floats, under both float weights and attention.
//
// A lane is an output, whose sum takes its terms one by one and in order. So no way of cutting the work
// changes a bit of it. Many inputs pass over a panel of floats. A few meet the matrix as it is read.
#pragma once

#include <algorithm>

#include "ahead.h"
#include "formats/floats.h"

namespace pyllama {
namespace {

constexpr int kStripVectors = kRegisters / 8, kStrip = kStripVectors * kLanes;
constexpr int kPassInputs = 6, kFewInputs = 8;
constexpr int64_t kPanelDepth = std::max(4096 / kStrip, 128);  // whole blocks of any format that is turned
constexpr int64_t kPanelFloats = kPanelDepth * kStrip;

// Lines of kStrip floats. cache_reader.h has other kinds of line.
struct Panel {
    static constexpr size_t kLineBytes = kStrip;  // to ask for, as each is used: two passes fetch the next panel of F16
    const float *first;
    int64_t stride;

    void read(int64_t line, Floats *out) const {
        unrolled<kStripVectors>([&](auto v) { out[v] = load(first + line * stride + v * kLanes); });
    }
};

// Where each input's sums go.
struct Sums {
    float *first;
    int64_t stride;
    bool are_begun;
};

template <int Count, class Lines>
PYLLAMA_KERNEL void pass_over(const Lines &lines, int64_t depth, const float *const *inputs, const Sums &out, Ahead &given) {
    Ahead ahead = given;
    Floats sums[Count][kStripVectors], line[kStripVectors];
    const auto for_each_sum = [&](auto visit) {
        unrolled<Count>([&](auto r) { unrolled<kStripVectors>([&](auto v) { visit(sums[r][v], out.first + r * out.stride + v * kLanes); }); });
    };
    for_each_sum([&](Floats &sum, float *at) { sum = out.are_begun ? load(at) : splat(0.0f); });
    const auto take_line = [&](int64_t i) {
        lines.read(i, line);
        unrolled<Count>([&](auto r) { unrolled<kStripVectors>([&](auto v) { sums[r][v] = fma(splat(inputs[r][i]), line[v], sums[r][v]); }); });
    };
    // Four lines a turn, or the loops' own work would rival theirs.
    int64_t i = 0;
    for (; i + 4 <= depth && !ahead.is_done(); i += 4) {
        ahead.fetch(4 * Lines::kLineBytes);
#pragma GCC unroll 4
        for (int next = 0; next < 4; ++next) take_line(i + next);
    }
#pragma GCC unroll 4
    for (; i < depth; ++i) take_line(i);
    for_each_sum([&](Floats &sum, float *at) { store(at, sum); });
    given = ahead;
}

// Adds `input(r)[i]` times line i to sums r, for each r below `count`.
template <class Lines, class Input>
void multiply(const Lines &lines, int64_t depth, int64_t count, Input input, Sums sums, Ahead &ahead) {
    for (int64_t first = 0, size; first < count; first += size, sums.first += size * sums.stride) {
        const int64_t left = count - first;
        size = left > 2 * kPassInputs ? kPassInputs : left > kPassInputs ? ceil_div(left, 2) : left;
        with_constant<kPassInputs>(size, [&](auto rows) {
            const float *inputs[rows];
            for (int r = 0; r < rows; ++r) inputs[r] = input(first + r);
            pass_over<rows>(lines, depth, inputs, sums, ahead);
        });
    }
}

// Makes some columns of kStrip rows the lines of a panel.
template <class Format>
PYLLAMA_KERNEL void turn(Rows rows, size_t at, int64_t columns, float *panel) {
    const size_t whole = at + columns / Format::kColumns * Format::kBytes, rest = columns % Format::kColumns * Format::kBytes / Format::kColumns;
    for (int v = 0; v < kStripVectors; ++v, rows += kLanes) {
        float *line = panel + v * kLanes;
        const auto take = [&](Floats column) { store(line, column), line += kStrip; };
        for (size_t block = at; block < whole; block += Format::kBytes) Format::turn(rows, block, take);
        if (!rest) continue;
        if constexpr (std::is_same_v<Format, F32>) {  // as a convolution's four taps are
            if (Ints words[4]; rest == 16) {
                read16(rows, whole, words), unrolled<4>([&](auto i) { take(as_floats(words[i])); });
                continue;
            }
        }
        char padded[kLanes][Format::kBytes] = {};
        const char *copies[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) copies[lane] = static_cast<char *>(std::memcpy(padded[lane], rows[lane] + whole, rest));
        Format::turn(copies, 0, take);
    }
}

template <class Format, int Count>
PYLLAMA_KERNEL void pass_turning(Rows rows, int vectors, size_t at, int64_t columns, const float *const *inputs, const Sums &out, Ahead &given) {
    Ahead ahead = given;
    // A long run of each vector's rows at a time, since rows a power of two apart evict each other from L1.
    for (int64_t first = 0; first < columns; first += kPanelDepth) {
        for (int v = 0; v < vectors; ++v) {
            Floats sums[Count];
            unrolled<Count>([&](auto r) { sums[r] = first ? load(out.first + r * out.stride + v * kLanes) : splat(0.0f); });
            size_t block = at + first / Format::kColumns * Format::kBytes;
            for (int64_t column = first, end = std::min(first + kPanelDepth, columns); column < end; block += Format::kBytes) {
                ahead.fetch(kLanes * Format::kBytes);
                Format::turn(rows + v * kLanes, block, [&](Floats values) {
                    unrolled<Count>([&](auto r) { sums[r] = fma(splat(inputs[r][column]), values, sums[r]), settle(sums[r]); });
                    ++column;
                });
            }
            unrolled<Count>([&](auto r) { store(out.first + r * out.stride + v * kLanes, sums[r]); });
        }
    }
    given = ahead;
}

template <class Format>
bool needs_no_panel(int64_t inputs, int64_t columns) { return inputs <= kFewInputs && columns % Format::kColumns == 0; }

// As `turn` and then `multiply`, for whole rows.
template <class Format, class Input>
void multiply_turning(Rows rows, int vectors, size_t at, int64_t columns, int64_t count, Input input, const Sums &sums, Ahead &ahead) {
    const float *inputs[kFewInputs];
    for (int64_t r = 0; r < count; ++r) inputs[r] = input(r);
    with_constant<kFewInputs>(count, [&](auto size) { pass_turning<Format, size>(rows, vectors, at, columns, inputs, sums, ahead); });
}

}  // namespace
}  // namespace pyllama
