// GATED_DELTA_NET. The rows of a head's state are independent, so a strip of them stays in L1 while the
// tokens pass in order. The chunked algorithm would be faster on prompts, but rounds at a batch's edges.
#pragma once

#include <cmath>

#include "exponential.h"
#include "graph/workshop.h"

namespace pyllama {
namespace {

class DeltaNet {
  public:
    static void compute(Workshop &workshop, ggml_tensor *op) {
        const DeltaNet net(op);
        int64_t rows = kMostRows;
        while (rows > 8 && net.heads * net.sequences * ceil_div(net.size, rows) < workshop.tasks_wanted()) rows /= 2;
        const int64_t strips = ceil_div(net.size, rows);
        const Scratch scratch = workshop.scratch(0, 3 * net.size * sizeof(float));
        workshop.crew.run(net.sequences * net.heads * strips, [&](int64_t task, int thread) {
            const int64_t head = task / strips, first = task % strips * rows;
            net.run_strip(head / net.heads, head % net.heads, first, std::min(first + rows, net.size), reinterpret_cast<float *>(scratch.of(thread)));
        });
    }

  private:
    static constexpr int64_t kMostRows = 64;
    static constexpr int kRowsAtOnce = 4;

    explicit DeltaNet(const ggml_tensor *op)
        : op(op), size(op->src[2]->ne[0]), heads(op->src[2]->ne[1]), tokens(op->src[2]->ne[2]), sequences(op->src[2]->ne[3]) {}

    // The result is every token's output, and then the last few states, newest first.
    float *snapshot(int64_t age, int64_t sequence, int64_t head) const {
        return static_cast<float *>(op->data) + size * heads * tokens * sequences + ((age * sequences + sequence) * heads + head) * size * size;
    }

    PYLLAMA_KERNEL void run_strip(int64_t sequence, int64_t head, int64_t first, int64_t end, float *own) const {
        float *const decay = own, *const decayed_key = own + size, *const decayed_query = own + 2 * size;
        const float *state = row_of<float>(op->src[5], 0, 0, sequence) + head * size * size;
        const float scale = 1 / std::sqrt(float(size));
        for (int64_t token = 0; token < tokens; ++token) {
            const auto input = [&](int source) {
                const ggml_tensor *tensor = op->src[source];
                return row_of<const float>(tensor, head % tensor->ne[1], token, sequence / (sequences / tensor->ne[3]));
            };
            const float *query = input(0), *key = input(1), *value = input(2), *gate = input(3), beta = *input(4);
            if (op->src[3]->ne[0] == 1) {
                std::fill_n(decay, size, std::exp(*gate));
            } else {
                std::transform(gate, gate + size, decay, [](float x) { return std::exp(x); });
            }
            Floats overlaps = splat(0.0f);
            for (int64_t i = 0; i < size; i += kLanes) {
                store(decayed_key + i, mul(load(key + i), load(decay + i))), store(decayed_query + i, mul(load(query + i), load(decay + i)));
                overlaps = fma(load(key + i), load(query + i), overlaps);
            }
            const float overlap = sum_of(overlaps);

            float *const next = snapshot(std::min<int64_t>(tokens - token, op->op_params[0]) - 1, sequence, head);
            float *const out = static_cast<float *>(op->data) + ((sequence * tokens + token) * heads + head) * size;
            for (int64_t row = first; row < end; row += kRowsAtOnce) {
                Floats recalled[kRowsAtOnce] = {}, answers[kRowsAtOnce] = {}, deltas[kRowsAtOnce];
                for (int64_t i = 0; i < size; i += kLanes) {
                    unrolled<kRowsAtOnce>([&](auto r) {
                        const Floats held = load(state + (row + r) * size + i);
                        recalled[r] = fma(held, load(decayed_key + i), recalled[r]), answers[r] = fma(held, load(decayed_query + i), answers[r]);
                    });
                }
                unrolled<kRowsAtOnce>([&](auto r) {
                    const float delta = (value[row + r] - sum_of(recalled[r])) * beta;
                    out[row + r] = (sum_of(answers[r]) + delta * overlap) * scale, deltas[r] = splat(delta);
                });
                for (int64_t i = 0; i < size; i += kLanes) {
                    const Floats keys = load(key + i), decays = load(decay + i);
                    unrolled<kRowsAtOnce>([&](auto r) {
                        const int64_t at = (row + r) * size + i;
                        store(next + at, fma(deltas[r], keys, mul(load(state + at), decays)));
                    });
                }
            }
            state = next;
        }
    }

    const ggml_tensor *const op;
    const int64_t size, heads, tokens, sequences;
};

}  // namespace
}  // namespace pyllama
