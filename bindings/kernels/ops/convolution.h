// SSM_CONV: each channel's own few taps, along its tokens. A lane is a channel.
#pragma once

#include "float_panel.h"
#include "formats/floats.h"

namespace pyllama {
namespace {

void convolution(Workshop &workshop, ggml_tensor *op) {
    const ggml_tensor *input = op->src[0], *weights = op->src[1];
    const int64_t taps = weights->ne[0], channels = op->ne[0], tokens = op->ne[1], strips = channels / kStrip;
    const int64_t each = ceil_div(64, tokens), step = kPanelDepth + 1 - taps;
    const Scratch scratch = workshop.scratch(0, 2 * kPanelFloats * sizeof(float));
    workshop.crew.run(ceil_div(op->ne[2] * strips, each), [&](int64_t task, int thread) {
        float *const factors = reinterpret_cast<float *>(scratch.of(thread)), *const values = factors + kPanelFloats;
        for (int64_t strip = task * each; strip < std::min((task + 1) * each, op->ne[2] * strips); ++strip) {
            const int64_t sequence = strip / strips, first = strip % strips * kStrip;
            const auto read = [&](const ggml_tensor *tensor, int64_t slice, int64_t column, int64_t columns, float *panel) {
                const char *rows[kStrip];
                for (int i = 0; i < kStrip; ++i) rows[i] = row_of<char>(tensor, first + i, slice);
                turn<F32>(rows, column * sizeof(float), columns, panel);
            };
            read(weights, 0, 0, taps, factors);
            for (int64_t start = 0; start < tokens; start += step) {
                const int64_t count = std::min(step, tokens - start);
                read(input, sequence, start, count + taps - 1, values);
                for (int64_t at = 0; at < count * kStrip; at += kLanes) {
                    Floats sum = splat(0.0f);
                    for (int64_t tap = 0; tap < taps; ++tap) sum = fma(load(values + tap * kStrip + at), load(factors + tap * kStrip + at % kStrip), sum);
                    store(row_of<float>(op, start + at / kStrip, sequence) + first + at % kStrip, sum);
                }
            }
        }
    });
}

}  // namespace
}  // namespace pyllama
