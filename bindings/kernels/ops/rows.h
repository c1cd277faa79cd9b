// Small operations on rows of F32, which ggml does a float at a time.
#pragma once

#include <cmath>

#include "graph/workshop.h"

namespace pyllama {
namespace {

// Calls `work(i1, i2, i3)` for each row of the result.
template <class Work>
void for_each_row(Workshop &workshop, const ggml_tensor *op, Work work) {
    constexpr int64_t kTaskFloats = 1 << 13;
    const int64_t rows = op->ne[1] * op->ne[2] * op->ne[3], each = ceil_div(kTaskFloats, op->ne[0]);
    workshop.crew.run(ceil_div(rows, each), [&](int64_t task, int) {
        int64_t row = task * each, i1 = row % op->ne[1], i2 = row / op->ne[1] % op->ne[2], i3 = row / op->ne[1] / op->ne[2];
        for (const int64_t end = std::min(row + each, rows); row < end; ++row) {
            work(i1, i2, i3);
            if (++i1 < op->ne[1]) continue;
            if (i1 = 0; ++i2 == op->ne[2]) i2 = 0, ++i3;
        }
    });
}

inline void scale_row(const float *in, float factor, float *out, int64_t count) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(out + i, mul(load(in + i), splat(factor)));
    for (; i < count; ++i) out[i] = in[i] * factor;
}

// MUL by one number for each row, as an expert's output is by its weight.
void scale_rows(Workshop &workshop, ggml_tensor *op) {
    const ggml_tensor *factors = op->src[1];
    for_each_row(workshop, op, [&](int64_t i1, int64_t i2, int64_t i3) {
        const float factor = *row_of<float>(factors, i1 % factors->ne[1], i2 % factors->ne[2], i3 % factors->ne[3]);
        scale_row(row_of<float>(op->src[0], i1, i2, i3), factor, row_of<float>(op, i1, i2, i3), op->ne[0]);
    });
}

void rms_norm(Workshop &workshop, ggml_tensor *op) {
    const int64_t count = op->ne[0];
    const float epsilon = read_as<float>(op->op_params);
    for_each_row(workshop, op, [&](int64_t i1, int64_t i2, int64_t i3) {
        const float *in = row_of<float>(op->src[0], i1, i2, i3);
        Floats squares[2] = {};
        int64_t i = 0;
        for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
            unrolled<2>([&](auto v) { squares[v] = fma(load(in + i + v * kLanes), load(in + i + v * kLanes), squares[v]); });
        }
        float total = sum_of(add(squares[0], squares[1]));
        for (; i < count; ++i) total += in[i] * in[i];
        scale_row(in, 1 / std::sqrt(total / float(count) + epsilon), row_of<float>(op, i1, i2, i3), count);
    });
}

}  // namespace
}  // namespace pyllama
