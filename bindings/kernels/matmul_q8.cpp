// Q8_0 weights times F32 activations.
//
// ggml rounds activations to 8 bits, with a scale for every 32. Here they get 16 bits and one scale a
// token. That is more exact, and it takes the sign fix-ups and the product of scales out of the
// inner loop, which leaves five vector operations for 32 products.
#include <algorithm>

#include "kernels.h"

#ifdef PYLLAMA_KERNELS
namespace pyllama {
namespace {

constexpr int kBlock = 32;
constexpr int kMaxTile = 8;       // tokens whose sums stay in registers
constexpr int kFewTokens = 2;     // up to here, rounding them again is cheaper than a barrier
constexpr int kPanelBytes = 128 * 1024;  // of weights, which stay in cache while the tokens pass
constexpr int kPrefetchBytes = 2048;

struct Block {
    uint16_t scale;
    int8_t values[kBlock];
};

// The rounded activations. Tokens come in tiles, and a tile is stored block by block.
struct Tokens {
    int64_t count, width, tiles;
    int16_t *values;
    float *scales;

    Tokens(const ggml_tensor *input, char *memory)
        : count(input->ne[1] * input->ne[2] * input->ne[3]),
          width(input->ne[0]),
          tiles((count + kMaxTile - 1) / kMaxTile),
          values(reinterpret_cast<int16_t *>(memory)),
          scales(reinterpret_cast<float *>(values + count * width)) {}

    static size_t bytes(const ggml_tensor *input) {
        return GGML_PAD(ggml_nelements(input) * sizeof(int16_t) + ggml_nrows(input) * sizeof(float), kCacheLine);
    }

    int64_t first_of(int64_t tile) const { return tile * count / tiles; }

    void round(const ggml_tensor *input, int64_t tile) {
        const int64_t first = first_of(tile), size = first_of(tile + 1) - first;
        for (int64_t i = 0; i < size; ++i) {
            const float *row = static_cast<const float *>(input->data) + (first + i) * width;
            scales[first + i] = round_row(row, values + first * width + i * kBlock, size * kBlock);
        }
    }

    float round_row(const float *row, int16_t *out, int64_t stride) const {
        __m256 largest = _mm256_set1_ps(1e-30f);
        for (int64_t i = 0; i < width; i += 8) {
            largest = _mm256_max_ps(largest, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(row + i)));
        }
        const float scale = max_of(largest) / 32767;
        const __m256 inverse = _mm256_set1_ps(1 / scale);
        for (int64_t i = 0; i < width; i += 16) {
            const __m256i low = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(row + i), inverse));
            const __m256i high = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(row + i + 8), inverse));
            _mm256_store_si256(reinterpret_cast<__m256i *>(out + i / kBlock * stride + i % kBlock),
                               _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8));
        }
        return scale;
    }
};

// `rows` rows of weights times one tile of tokens.
template <int Size>
void multiply(const Block *weights, int64_t rows, int64_t blocks, const int16_t *tile, const float *scales,
              float *out, int64_t out_stride) {
    for (int64_t row = 0; row < rows; ++row) {
        __m256 sums[Size] = {};
        const auto *inputs = reinterpret_cast<const __m256i *>(tile);
        for (const Block *end = weights + blocks; weights < end; ++weights) {
            _mm_prefetch(reinterpret_cast<const char *>(weights) + kPrefetchBytes, _MM_HINT_T0);
            const auto *values = reinterpret_cast<const __m128i *>(weights->values);
            const __m256i low = _mm256_cvtepi8_epi16(_mm_loadu_si128(values));
            const __m256i high = _mm256_cvtepi8_epi16(_mm_loadu_si128(values + 1));
            const __m256 scale = _mm256_cvtph_ps(_mm_set1_epi16(weights->scale));
#pragma GCC unroll 8
            for (int i = 0; i < Size; ++i, inputs += 2) {
                const __m256i dot = _mm256_add_epi32(_mm256_madd_epi16(low, inputs[0]), _mm256_madd_epi16(high, inputs[1]));
                sums[i] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dot), scale, sums[i]);
            }
        }
#pragma GCC unroll 8
        for (int i = 0; i < Size; ++i) out[i * out_stride + row] = sum_of(sums[i]) * scales[i];
    }
}

bool handles(const ggml_tensor *op) { return is_plain_product(op) && op->src[0]->type == GGML_TYPE_Q8_0; }

size_t work_size(const ggml_tensor *op, int threads) {
    return Tokens::bytes(op->src[1]) * (ggml_nrows(op->src[1]) <= kFewTokens ? threads : 1);
}

void run(const ggml_compute_params *params, ggml_tensor *op) {
    const ggml_tensor *input = op->src[1];
    const bool few = ggml_nrows(input) <= kFewTokens;
    Tokens tokens(input, aligned(params->wdata) + (few ? params->ith * Tokens::bytes(input) : 0));
    for (int64_t tile = few ? 0 : params->ith; tile < tokens.tiles; tile += few ? 1 : params->nth) {
        tokens.round(input, tile);
    }
    if (!few) begin_tasks(params);

    // With few tokens memory is the limit, and each thread streams one share. With more, they take panels.
    const int64_t rows = op->ne[0], blocks = tokens.width / kBlock;
    const int64_t share = (rows + params->nth - 1) / params->nth;
    const int64_t fitting = kPanelBytes / (blocks * sizeof(Block));
    const int64_t panel = GGML_PAD(few ? share : std::max<int64_t>(std::min(fitting, share / 2), 1), 16);
    for (int64_t row = params->ith * panel; row < rows;) {
        const Block *weights = static_cast<const Block *>(op->src[0]->data) + row * blocks;
        for (int64_t tile = 0; tile < tokens.tiles; ++tile) {
            const int64_t first = tokens.first_of(tile);
            with_size<kMaxTile>(tokens.first_of(tile + 1) - first, [&](auto size) {
                multiply<size>(weights, std::min(panel, rows - row), blocks, tokens.values + first * tokens.width,
                               tokens.scales + first, static_cast<float *>(op->data) + first * rows + row, rows);
            });
        }
        row = few ? rows : next_task(params) * panel;
    }
}

}  // namespace

const Kernel matmul_q8{handles, work_size, run};

}  // namespace pyllama
#endif
