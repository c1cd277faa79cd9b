// Attention over an F16 cache.
//
// ggml takes one head and one key at a time, with a call for each dot product and each exponential.
// Here the heads that share a key head are taken together, in three vector passes: scores, softmax
// and values. A token's result does not depend on what else is in the batch.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels.h"
#include "vec.h"

#ifdef PYLLAMA_KERNELS
namespace pyllama {
namespace {

constexpr int kSums = 4;
constexpr int kMaxHeads = kRegisters * 3 / 4 / kSums;  // as many as keep their sums in registers
constexpr uint16_t kMasked = 0xfc00;  // -inf

// The cache rows that one token attends to, padded to a multiple of 8 with weightless ones.
struct Visible {
    int32_t *rows;
    float *biases;
    int64_t count = 0;

    void find(const uint16_t *mask, const int32_t *row_of, int64_t columns) {
        count = 0;
        for (int64_t column = 0; column < columns; ++column) {
            if (mask[column] == kMasked) continue;
            rows[count] = row_of ? row_of[column] : column;
            biases[count] = _cvtsh_ss(mask[column]);
            count += rows[count] >= 0;
        }
        for (; count % 8; ++count) rows[count] = rows[0], biases[count] = -INFINITY;
    }
};

struct Matrix {
    const char *data;
    size_t stride;
    int64_t width;

    const uint16_t *row(int64_t index) const { return reinterpret_cast<const uint16_t *>(data + index * stride); }
};

Matrix head_of(const ggml_tensor *tensor, int64_t head, int64_t slice) {
    return {static_cast<const char *>(tensor->data) + head * tensor->nb[2] + slice * tensor->nb[3], tensor->nb[1], tensor->ne[0]};
}

template <int Heads>
void score(const float *queries, size_t query_stride, Matrix keys, const Visible &visible, float scale, float *scores) {
    for (int64_t first = 0; first < visible.count; first += kSums) {
        Floats sums[Heads][kSums] = {};
        const uint16_t *rows[kSums];
        for (int lane = 0; lane < kSums; ++lane) rows[lane] = keys.row(visible.rows[first + lane]);
        for (int64_t i = 0; i < keys.width; i += kLanes) {
            Floats query[Heads];
            for (int head = 0; head < Heads; ++head) query[head] = load(queries + head * query_stride + i);
            for (int lane = 0; lane < kSums; ++lane) {
                const Floats key = load(rows[lane] + i);
                for (int head = 0; head < Heads; ++head) sums[head][lane] = times_plus(query[head], key, sums[head][lane]);
            }
        }
        for (int head = 0; head < Heads; ++head) {
            _mm_storeu_ps(scores + head * visible.count + first,
                          _mm_fmadd_ps(totals_of(sums[head]), _mm_set1_ps(scale), _mm_loadu_ps(visible.biases + first)));
        }
    }
}

// Turns scores into weights, and returns what makes those add up to 1.
float soften(float *scores, int64_t count) {
    __m256 largest = _mm256_set1_ps(-INFINITY);
    for (int64_t i = 0; i < count; i += 8) largest = _mm256_max_ps(largest, _mm256_loadu_ps(scores + i));
    return count ? 1 / ggml_vec_soft_max_f32(count, scores, scores, max_of(largest)) : 0;
}

template <int Heads, int Vectors>
void mix(const float *weights, const float *factors, Matrix values, const Visible &visible, float *out) {
    for (int64_t i = 0; i < values.width; i += kLanes * Vectors) {
        Floats sums[Heads][Vectors] = {};
        for (int64_t n = 0; n < visible.count; ++n) {
            const uint16_t *row = values.row(visible.rows[n]) + i;
            Floats weight[Heads];
            for (int head = 0; head < Heads; ++head) weight[head] = spread(weights[head * visible.count + n]);
            for (int lane = 0; lane < Vectors; ++lane) {
                const Floats value = load(row + kLanes * lane);
                for (int head = 0; head < Heads; ++head) sums[head][lane] = times_plus(weight[head], value, sums[head][lane]);
            }
        }
        for (int head = 0; head < Heads; ++head) {
            for (int lane = 0; lane < Vectors; ++lane) {
                store(out + head * values.width + i + kLanes * lane, times(sums[head][lane], spread(factors[head])));
            }
        }
    }
}

template <int Heads>
void attend(const float *queries, size_t query_stride, Matrix keys, Matrix values, const Visible &visible,
            float scale, float *scores, float *out) {
    score<Heads>(queries, query_stride, keys, visible, scale, scores);
    float factors[Heads];
    for (int head = 0; head < Heads; ++head) factors[head] = soften(scores + head * visible.count, visible.count);
    const auto mixer = values.width % (kSums * kLanes) ? mix<Heads, 32 / kLanes> : mix<Heads, kSums>;
    mixer(scores, factors, values, visible, out);
}

float parameter(const ggml_tensor *op, int index) {
    float value;
    std::memcpy(&value, op->op_params + index, sizeof value);
    return value;
}

int64_t columns_of(const ggml_tensor *op) { return op->src[5] ? op->src[5]->ne[0] : op->src[1]->ne[1]; }

bool handles(const ggml_tensor *op) {
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3], *sinks = op->src[4];
    const bool plain = mask && mask->ne[2] == 1 && !sinks && !op->src[6] && parameter(op, 1) == 0 && parameter(op, 2) == 0;
    // With no heads to take together, ggml's tiles are as good for long inputs.
    const bool gains = q->ne[2] > k->ne[2] || q->ne[1] < 64;
    return plain && gains && q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16 &&
           k->ne[0] % kLanes == 0 && v->ne[0] % 32 == 0 && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] &&
           ggml_is_contiguous(op);
}

size_t work_size(const ggml_tensor *op, int threads) {
    return threads * (2 + kMaxHeads) * GGML_PAD(columns_of(op), 16) * sizeof(float);
}

void run(const ggml_compute_params *params, ggml_tensor *op) {
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3], *row_lists = op->src[5];
    const int64_t columns = columns_of(op), room = GGML_PAD(columns, 16);
    auto *memory = reinterpret_cast<float *>(aligned(params->wdata) + params->ith * work_size(op, 1));
    Visible visible{reinterpret_cast<int32_t *>(memory), memory + room};

    // A task is one token and up to kMaxHeads heads of one key head.
    const int64_t sharing = q->ne[2] / k->ne[2], parts = (sharing + kMaxHeads - 1) / kMaxHeads;
    const int64_t groups = k->ne[2] * parts, tokens = q->ne[1] * q->ne[3];
    const bool by_token = tokens >= 4 * params->nth || tokens % params->nth == 0;
    for (int64_t index = 0; index < tokens; ++index) {
        const int64_t token = index % q->ne[1], slice = index / q->ne[1];
        bool found = false;
        for (int64_t group = 0; group < groups; ++group) {
            if ((by_token ? index : index * groups + group) % params->nth != params->ith) continue;
            if (!std::exchange(found, true)) {
                const auto *row_of = row_lists ? head_of(row_lists, 0, 0).row(slice) : nullptr;
                visible.find(head_of(mask, 0, slice % mask->ne[3]).row(token), reinterpret_cast<const int32_t *>(row_of), columns);
            }
            const int64_t key_head = group / parts, key_slice = slice / (q->ne[3] / k->ne[3]);
            const int64_t first = group * sharing / parts, heads = (group + 1) * sharing / parts - first;
            with_size<kMaxHeads>(heads, [&](auto size) {
                attend<size>(reinterpret_cast<const float *>(head_of(q, first, slice).row(token)), q->nb[2] / sizeof(float),
                             head_of(k, key_head, key_slice), head_of(v, key_head, key_slice), visible, parameter(op, 0),
                             memory + 2 * room, static_cast<float *>(op->data) + (index * q->ne[2] + first) * v->ne[0]);
            });
        }
    }
}

}  // namespace

const Kernel attention_f16{handles, work_size, run};

}  // namespace pyllama
#endif
