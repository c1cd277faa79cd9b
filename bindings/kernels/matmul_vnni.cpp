// Quantized weights times F32 activations, with AVX-512's dot products.
//
// As in matmul_q8.cpp, activations get 16 bits and one scale a token. The weights are turned as they
// are read (see formats.h), so no lanes are added up and no repacked copy is kept. A few tokens are
// multiplied in that same pass. For more, a panel is turned once into memory. Both do the same
// arithmetic, so a token's result does not depend on what else is in the batch.
#include <algorithm>

#include "formats.h"

#ifdef PYLLAMA_VNNI
namespace pyllama {
namespace {

constexpr int kOnePass = 9;  // tokens whose sums stay in registers beside the turning
constexpr int kTile = 6;     // tokens whose sums stay in registers for two vectors of rows
constexpr int kPanel = 2 * kLanes;
constexpr int kBlock = 32;
constexpr int kFewTokens = 2;  // up to here, rounding them again is cheaper than a barrier

// The rounded activations. Tokens come in tiles, and a tile is stored block by block.
struct Tokens {
    int64_t count, width, tiles;
    int32_t *pairs;
    float *block_sums, *scales;

    Tokens(const ggml_tensor *input, char *memory)
        : count(ggml_nrows(input)),
          width(input->ne[0]),
          tiles(count <= kOnePass ? 1 : (count + kTile - 1) / kTile),
          pairs(reinterpret_cast<int32_t *>(memory)),
          block_sums(reinterpret_cast<float *>(pairs + count * width / 2)),
          scales(block_sums + count * width / kBlock) {}

    static size_t bytes(const ggml_tensor *input) {
        return GGML_PAD(2 * ggml_nelements(input) + 4 * (ggml_nelements(input) / kBlock + ggml_nrows(input)), kCacheLine);
    }

    int64_t first_of(int64_t tile) const { return tile * count / tiles; }

    void round(const ggml_tensor *input, int64_t token) {
        const int64_t tile = ((token + 1) * tiles - 1) / count, first = first_of(tile), size = first_of(tile + 1) - first;
        const float *row = static_cast<const float *>(input->data) + token * width;
        Floats largest = spread(1e-30f);
        for (int64_t i = 0; i < width; i += kLanes) largest = _mm512_max_ps(largest, _mm512_abs_ps(load(row + i)));
        const Floats inverse = spread(1 / (scales[token] = _mm512_reduce_max_ps(largest) / 32767));
        for (int64_t i = 0, place = first * width / kBlock + token - first; i < width; i += kBlock, place += size) {
            const Words low = _mm512_cvtps_epi32(times(load(row + i), inverse));
            const Words high = _mm512_cvtps_epi32(times(load(row + i + kLanes), inverse));
            const Words packed = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi32(low, high));
            _mm512_store_si512(pairs + place * kBlock / 2, _mm512_shufflehi_epi16(_mm512_shufflelo_epi16(packed, 0xd8), 0xd8));
            block_sums[place] = _mm512_reduce_add_epi32(_mm512_add_epi32(low, high));
        }
    }
};

// The sums of `Size` tokens times `Vectors` vectors of rows.
template <class Format, int Size, int Vectors>
struct Product {
    const int32_t *pairs;
    const float *block_sums;
    int pair = 0;  // in this group of columns
    int group = 0;
    Words dots[Size][Vectors] = {};
    Floats sums[Size][Vectors] = {};

    Product(const Tokens &tokens, int64_t first)
        : pairs(tokens.pairs + first * tokens.width / 2), block_sums(tokens.block_sums + first * tokens.width / kBlock) {}

    void add(const Words *weights) {
        UNROLLED for (int i = 0; i < Size; ++i) {
            const Words values = _mm512_set1_epi32(pairs[i * kBlock / 2 + pair]);
            UNROLLED for (int v = 0; v < Vectors; ++v) {
                // With the intrinsic, GCC 12 copies each sum to another register and back.
                if (pair) asm("vpdpwssd %2, %1, %0" : "+v"(dots[i][v]) : "v"(weights[v]), "v"(values));
                else dots[i][v] = _mm512_madd_epi16(weights[v], values);
            }
        }
        ++pair;
    }

    void scale(const Floats *scales, const Floats *offsets) {
        UNROLLED for (int i = 0; i < Size; ++i) {
            UNROLLED for (int v = 0; v < Vectors; ++v) {
                sums[i][v] = times_plus(_mm512_cvtepi32_ps(dots[i][v]), scales[v], sums[i][v]);
                if (Format::kHasOffset) sums[i][v] = _mm512_fnmadd_ps(spread(block_sums[i]), offsets[v], sums[i][v]);
            }
        }
        pair = 0;
        block_sums += Size;
        const bool ends_block = Format::kGroup == kBlock || ++group % 2 == 0;
        pairs += Format::kGroup / 2 + (ends_block ? (Size - 1) * kBlock / 2 : 0);
    }

    void write(const float *scales, float *out, int64_t stride) const {
        UNROLLED for (int i = 0; i < Size; ++i) {
            UNROLLED for (int v = 0; v < Vectors; ++v) store(out + i * stride + v * kLanes, times(sums[i][v], spread(scales[i])));
        }
    }
};

// Gives `sink` the whole of 16 rows. Meanwhile it asks memory for the next 16.
template <class Format, class Sink>
void read_rows(Rows rows, Sink &sink) {
    constexpr int kBytes = kLanes * Format::kBytes * Format::kGroup / Format::kColumns;
    struct {
        Sink &sink;
        const char *wanted;

        void add(Words weights) { sink.add(&weights); }
        void scale(Floats scale, Floats offset) {
            sink.scale(&scale, &offset);
            UNROLLED for (int i = 0; i < kBytes; i += kCacheLine) _mm_prefetch(wanted + i, _MM_HINT_T0);
            wanted += kBytes;
        }
    } prefetching{sink, rows.first + kLanes * rows.stride};
    for (const char *end = rows.first + rows.stride; rows.first < end; rows.first += Format::kBytes) Format::read(rows, prefetching);
}

template <class Format, int Size>
__attribute__((flatten, noinline)) void multiply_rows(Rows rows, const Tokens &tokens, float *out, int64_t out_stride) {
    Product<Format, Size, 1> product(tokens, 0);
    read_rows<Format>(rows, product);
    product.write(tokens.scales, out, out_stride);
}

// One group of columns of a turned panel.
template <class Format>
struct Group {
    Words weights[Format::kGroup / 2][2];
    Floats scales[2], offsets[2];
};

template <class Format>
__attribute__((flatten, noinline)) void turn(Rows rows, Group<Format> *panel, int vector) {
    struct {
        Group<Format> *group;
        int vector, pair;

        void add(const Words *weights) { group->weights[pair++][vector] = *weights; }
        void scale(const Floats *scale, const Floats *offset) {
            group->scales[vector] = *scale;
            if (Format::kHasOffset) group->offsets[vector] = *offset;
            ++group, pair = 0;
        }
    } writer{panel, vector, 0};
    read_rows<Format>(rows, writer);
}

template <class Format, int Size>
__attribute__((flatten, noinline)) void multiply_panel(const Group<Format> *panel, const Tokens &tokens, int64_t first, float *out,
                                                       int64_t out_stride) {
    Product<Format, Size, 2> product(tokens, first);
    for (const auto *end = panel + tokens.width / Format::kGroup; panel < end; ++panel) {
        UNROLLED for (const auto &weights : panel->weights) product.add(weights);
        product.scale(panel->scales, panel->offsets);
    }
    product.write(tokens.scales + first, out + first * out_stride, out_stride);
}

size_t panel_bytes(const ggml_tensor *op) { return op->src[0]->ne[0] / Q6_K::kGroup * sizeof(Group<Q6_K>); }  // the largest

template <class Format>
void multiply(const ggml_compute_params *params, ggml_tensor *op, const Tokens &tokens, char *memory) {
    const size_t stride = op->src[0]->nb[1];
    const auto rows_at = [&](int64_t row) { return Rows{static_cast<const char *>(op->src[0]->data) + row * stride, stride}; };
    const int64_t rows = op->ne[0], panels = rows / kPanel;
    float *out = static_cast<float *>(op->data);
    if (tokens.count <= kOnePass) {  // memory is the limit, and each thread streams one share
        const int64_t end = (params->ith + 1) * panels / params->nth * kPanel;
        return with_size<kOnePass>(tokens.count, [&](auto size) {
            for (int64_t row = params->ith * panels / params->nth * kPanel; row < end; row += kLanes) {
                multiply_rows<Format, size>(rows_at(row), tokens, out + row, rows);
            }
        });
    }
    auto *panel = reinterpret_cast<Group<Format> *>(memory);
    const int64_t run = std::max<int64_t>(panels / (4 * params->nth), 1) * kPanel;
    for (int64_t start = params->ith * run; start < rows; start = next_task(params) * run) {
        for (int64_t row = start; row < std::min(start + run, rows); row += kPanel) {
            for (int vector = 0; vector < 2; ++vector) turn(rows_at(row + vector * kLanes), panel, vector);
            for (int64_t tile = 0; tile < tokens.tiles; ++tile) {
                const int64_t first = tokens.first_of(tile);
                with_size<kTile>(tokens.first_of(tile + 1) - first,
                                 [&](auto size) { multiply_panel<Format, size>(panel, tokens, first, out + row, rows); });
            }
        }
    }
}

auto multiply_for(ggml_type type) {
    return type == GGML_TYPE_Q8_0 ? multiply<Q8_0> : type == GGML_TYPE_Q4_K ? multiply<Q4_K> : type == GGML_TYPE_Q6_K ? multiply<Q6_K> : nullptr;
}

bool handles(const ggml_tensor *op) { return is_plain_product(op) && multiply_for(op->src[0]->type) && op->ne[0] % kPanel == 0; }

size_t work_size(const ggml_tensor *op, int threads) {
    const ggml_tensor *input = op->src[1];
    return ggml_nrows(input) <= kFewTokens ? threads * Tokens::bytes(input) : Tokens::bytes(input) + threads * panel_bytes(op);
}

void run(const ggml_compute_params *params, ggml_tensor *op) {
    const ggml_tensor *input = op->src[1];
    const bool few = ggml_nrows(input) <= kFewTokens;
    char *memory = aligned(params->wdata);
    Tokens tokens(input, memory + (few ? params->ith * Tokens::bytes(input) : 0));
    const int64_t share = few ? 0 : params->ith, shares = few ? 1 : params->nth;
    for (int64_t token = share * tokens.count / shares; token < (share + 1) * tokens.count / shares; ++token) tokens.round(input, token);
    if (!few) begin_tasks(params);
    multiply_for(op->src[0]->type)(params, op, tokens, few ? nullptr : memory + Tokens::bytes(input) + params->ith * panel_bytes(op));
}

}  // namespace

const Kernel matmul_vnni{handles, work_size, run};

}  // namespace pyllama
#endif
