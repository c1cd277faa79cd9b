// F16 weights times many F32 activations.
//
// ggml converts both operands inside its inner loop, and adds up each result's lanes. Here a panel of
// weights is converted and turned once, so that the loop is only multiply-adds and a lane is a result.
#include <algorithm>
#include <array>
#include <utility>

#include "kernels.h"

#ifdef PYLLAMA_KERNELS
namespace pyllama {
namespace {

constexpr int kPanel = 16;      // rows of weights: two vectors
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
    __m256 low[Size] = {}, high[Size] = {};
#pragma GCC unroll 4
    for (int64_t column = 0; column < width; ++column, panel += kPanel) {
        const __m256 first = _mm256_load_ps(panel), second = _mm256_load_ps(panel + 8);
#pragma GCC unroll 6
        for (int i = 0; i < Size; ++i) {
            const __m256 value = _mm256_set1_ps(tokens[i * width + column]);
            low[i] = _mm256_fmadd_ps(first, value, low[i]);
            high[i] = _mm256_fmadd_ps(second, value, high[i]);
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < Size; ++i) {
        _mm256_storeu_ps(out + i * out_stride, low[i]);
        _mm256_storeu_ps(out + i * out_stride + 8, high[i]);
    }
}

template <size_t... Index>
constexpr auto by_tile_size(std::index_sequence<Index...>) {
    return std::array{multiply<Index + 1>...};
}
constexpr auto kMultiply = by_tile_size(std::make_index_sequence<kMaxTile>());

bool handles(const ggml_tensor *op) {
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    return weights->type == GGML_TYPE_F16 && input->type == GGML_TYPE_F32 && op->type == GGML_TYPE_F32 &&
           ggml_nrows(input) >= kMinTokens && weights->ne[0] % 8 == 0 && weights->ne[1] % kPanel == 0 &&
           ggml_is_matrix(weights) && ggml_is_contiguous(weights) && ggml_is_contiguous(input) &&
           ggml_is_contiguous(op) && op->op_params[1] == GGML_HINT_NONE;
}

size_t work_size(const ggml_tensor *op, int threads) { return op->src[0]->ne[0] * kPanel * sizeof(float) * threads; }

void run(const ggml_compute_params *params, ggml_tensor *op) {
    const int64_t width = op->src[0]->ne[0], rows = op->ne[0], count = ggml_nrows(op->src[1]);
    float *panel = reinterpret_cast<float *>(aligned(params->wdata)) + params->ith * width * kPanel;
    if (params->ith == 0) ggml_threadpool_chunk_set(params->threadpool, params->nth);
    ggml_barrier(params->threadpool);

    for (int64_t row = params->ith * kPanel; row < rows; row = ggml_threadpool_chunk_add(params->threadpool, 1) * kPanel) {
        const uint16_t *weights = static_cast<const uint16_t *>(op->src[0]->data) + row * width;
        for (int64_t column = 0; column < width; column += 8) {
            turn(weights + column, width, panel + column * kPanel);
            turn(weights + 8 * width + column, width, panel + column * kPanel + 8);
        }
        for (int64_t first = 0; first < count; first += kMaxTile) {
            kMultiply[std::min<int64_t>(kMaxTile, count - first) - 1](
                panel, width, static_cast<const float *>(op->src[1]->data) + first * width,
                static_cast<float *>(op->data) + first * rows + row, rows);
        }
    }
}

}  // namespace

const Kernel matmul_f16{handles, work_size, run};

}  // namespace pyllama
#endif
