// The product of floats, under both float weights and attention.
//
// A lane is an output, whose sum takes its terms one by one and in order. So no way of cutting the work
// changes a bit of it.
#pragma once

#include <algorithm>

#include "ahead.h"

namespace pyllama {
namespace {

constexpr int kStripVectors = kRegisters / 8, kStrip = kStripVectors * kLanes;
constexpr int kPassRows = 6;
constexpr int64_t kPanelDepth = 128;  // whole blocks of any format that is turned
constexpr int64_t kPanelFloats = kPanelDepth * kStrip;

// `depth` lines of kStrip floats.
struct Strip {
    const float *first;
    int64_t stride, depth;
};

// Where the sums of a strip go: kStrip for each input.
struct Sums {
    float *first;
    int64_t stride;
    bool are_begun;
};

template <int Count>
PYLLAMA_KERNEL void pass_over(const Strip &strip, const float *const *inputs, const Sums &out, Ahead &given) {
    Ahead ahead = given;
    Floats sums[Count][kStripVectors];
    const auto for_each_sum = [&](auto visit) {
        unrolled<Count>([&](auto r) { unrolled<kStripVectors>([&](auto v) { visit(sums[r][v], out.first + r * out.stride + v * kLanes); }); });
    };
    for_each_sum([&](Floats &sum, float *at) { sum = out.are_begun ? load(at) : splat(0.0f); });
    const float *line = strip.first;
    for (int64_t i = 0; i < strip.depth; ++i, line += strip.stride) {
        ahead.fetch_line();
        unrolled<Count>([&](auto r) {
            unrolled<kStripVectors>([&](auto v) { sums[r][v] = fma(splat(inputs[r][i]), load(line + v * kLanes), sums[r][v]); });
        });
    }
    for_each_sum([&](Floats &sum, float *at) { store(at, sum); });
    given = ahead;
}

// Adds `input(r)[i]` times line i of the strip to sums r, for each r below `count`.
template <class Input>
void multiply(const Strip &strip, int64_t count, Input input, Sums sums, Ahead &ahead) {
    for (int64_t first = 0; first < count; first += kPassRows, sums.first += kPassRows * sums.stride) {
        with_constant<kPassRows>(count - first, [&](auto rows) {
            const float *inputs[rows];
            for (int r = 0; r < rows; ++r) inputs[r] = input(first + r);
            pass_over<rows>(strip, inputs, sums, ahead);
        });
    }
}

// Makes some columns of kStrip rows the lines of a panel.
template <class Format>
PYLLAMA_KERNEL void turn(Rows rows, size_t at, int64_t columns, float *panel, Ahead &given) {
    Ahead ahead = given;
    const size_t whole = at + columns / Format::kColumns * Format::kBytes, rest = columns % Format::kColumns * Format::kBytes / Format::kColumns;
    for (int v = 0; v < kStripVectors; ++v, rows += kLanes) {
        float *line = panel + v * kLanes;
        const auto take = [&](Floats column) { store(line, column), line += kStrip; };
        for (size_t block = at; block < whole; block += Format::kBytes) {
            ahead.fetch(kLanes * Format::kBytes / kCacheLine / 2);
            Format::turn(rows, block, take);
        }
        if (!rest) continue;
        char padded[kLanes][Format::kBytes] = {};
        const char *copies[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) copies[lane] = static_cast<char *>(std::memcpy(padded[lane], rows[lane] + whole, rest));
        Format::turn(copies, 0, take);
    }
    given = ahead;
}

}  // namespace
}  // namespace pyllama
