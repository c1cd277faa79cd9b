// F16 weights times many F32 activations.
//
// ggml converts both operands inside its inner loop, and adds up each result's lanes. Here a panel of
// weights is converted and turned once, so that the loop is only multiply-adds and a lane is a result.
#include <algorithm>

#include "kernels.h"

#ifdef PYLLAMA_KERNELS
namespace pyllama {
namespace {

constexpr int kVectors = kRegisters / 8;
constexpr int kPanel = kVectors * kLanes;  // rows of weights
constexpr int kMaxTile = 6;     // tokens whose sums stay in registers
constexpr int kMinTokens = 32;  // fewer do not repay the turning

// Eight rows by eight columns, from `in` to `out[column * kPanel + row]`.
void turn(const uint16_t *in, int64_t width, float *out) {
    __m256 rows[8], pairs[8], quads[8];
    for (int i = 0; i < 8; ++i) rows[i] = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(in + i * width)));
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    for (int i = 0; i < 8; i += 2) {
        const int first = i / 4 * 4 + i / 2 % 2;
        quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    for (int i = 0; i < 4; ++i) {
        _mm256_store_ps(out + i * kPanel, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20));
        _mm256_store_ps(out + (i + 4) * kPanel, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31));
    }
}

template <int Size>
void multiply(const float *panel, int64_t width, const float *tokens, float *out, int64_t out_stride) {
    Floats sums[Size][kVectors] = {};
#pragma GCC unroll 4
    for (int64_t column = 0; column < width; ++column, panel += kPanel) {
        Floats weights[kVectors];
        for (int v = 0; v < kVectors; ++v) weights[v] = load(panel + v * kLanes);
#pragma GCC unroll 6
        for (int i = 0; i < Size; ++i) {
            const Floats value = spread(tokens[i * width + column]);
            for (int v = 0; v < kVectors; ++v) sums[i][v] = times_plus(weights[v], value, sums[i][v]);
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Size; ++i) {
        for (int v = 0; v < kVectors; ++v) store(out + i * out_stride + v * kLanes, sums[i][v]);
    }
}

bool handles(const ggml_tensor *op) {
    return is_plain_product(op) && op->src[0]->type == GGML_TYPE_F16 && ggml_nrows(op->src[1]) >= kMinTokens &&
           op->src[0]->ne[0] % 8 == 0 && op->ne[0] % kPanel == 0;
}

size_t work_size(const ggml_tensor *op, int threads) { return op->src[0]->ne[0] * kPanel * sizeof(float) * threads; }

void run(const ggml_compute_params *params, ggml_tensor *op) {
    const int64_t width = op->src[0]->ne[0], rows = op->ne[0], count = ggml_nrows(op->src[1]);
    float *panel = reinterpret_cast<float *>(aligned(params->wdata)) + params->ith * width * kPanel;
    begin_tasks(params);
    for (int64_t row = params->ith * kPanel; row < rows; row = next_task(params) * kPanel) {
        const uint16_t *weights = static_cast<const uint16_t *>(op->src[0]->data) + row * width;
        for (int part = 0; part < kPanel; part += 8) {
            for (int64_t column = 0; column < width; column += 8) turn(weights + part * width + column, width, panel + column * kPanel + part);
        }
        for (int64_t first = 0; first < count; first += kMaxTile) {
            with_size<kMaxTile>(std::min<int64_t>(kMaxTile, count - first), [&](auto size) {
                multiply<size>(panel, width, static_cast<const float *>(op->src[1]->data) + first * width,
                               static_cast<float *>(op->data) + first * rows + row, rows);
            });
        }
    }
}

}  // namespace

const Kernel matmul_f16{handles, work_size, run};

}  // namespace pyllama
#endif
