// What one unit's rows take from one chunk of keys.
#pragma once

#include <cmath>

#include "attention_parts.h"
#include "cache_reader.h"

namespace pyllama {
namespace {

// One thread's work on one unit. Its rows lie by the cache's head, then by token, then by query head.
class UnitAttention {
  public:
    static int64_t padded_width(const ggml_tensor *op) { return round_up(op->ne[0], kStrip); }

    static size_t bytes_for(const ggml_tensor *op, int64_t rows) {
        return sizeof(float) * (spare_floats(op->ne[0]) + rows * (kScoreStride + query_stride(op)));
    }

    UnitAttention(const ggml_tensor *op, const Unit &unit, char *memory)
        : op(op), k(op->src[1]), v(op->src[2]), unit(unit), group(op->src[0]->ne[2] / k->ne[2]), head_rows(unit.tokens * group),
          spare(reinterpret_cast<float *>(memory)), scores(spare + spare_floats(op->ne[0])), queries(scores + rows() * kScoreStride) {}

    int64_t rows() const { return unit.heads * head_rows; }

    void read_queries() const {
        const ggml_tensor *q = op->src[0];
        const float scale = setting(kScale) * kLog2E * (setting(kSoftcap) ? 2 / setting(kSoftcap) : 1);
        for (int64_t row = 0; row < rows(); ++row) {
            const float *query = row_of<float>(q, token_of(row), head_of(row), slice_of(row));
            std::transform(query, query + q->ne[0], queries + row * query_stride(op), [&](float x) { return x * scale; });
        }
    }

    void attend(int64_t chunk, const Parts &parts) const {
        const int64_t start = chunk * kChunkKeys - unit.strands->origin;
        if (start + kChunkKeys <= unit.shared_keys) return attend(span_of(*unit.strands, start, 0, unit.tokens), parts);
        for (const Strand *strand = unit.strands; strand < unit.strands + unit.strand_count; ++strand) {
            attend(span_of(*strand, start, strand->first_token - unit.first_token, strand->end_token - strand->first_token), parts);
        }
    }

    void write(int64_t row, Part &part) const {
        float weight = part.weight, scale = 1;
        if (const ggml_tensor *sinks = op->src[4]) {
            const float sink = static_cast<const float *>(sinks->data)[head_of(row)] * kLog2E, largest = std::max(part.largest, sink);
            scale = exp2(part.largest - largest), weight = weight * scale + exp2(sink - largest);
        }
        scale = weight == 0 ? 0 : scale / weight;
        float *out = row_of<float>(op, head_of(row), token_of(row), slice_of(row));
        std::transform(part.values(), part.values() + op->ne[0], out, [&](float x) { return x * scale; });
    }

  private:
    enum Setting { kScale, kMaxBias, kSoftcap };
    static constexpr int64_t kScoreStride = kChunkKeys + 16;  // so that rows fall in different sets of L1

    // The slots of a chunk that some rows of each head see. Slot 0 is key `start` of the strand.
    struct Span {
        const Strand &strand;
        int64_t start, first, end;
        int64_t first_row, rows;
    };

    static int64_t query_stride(const ggml_tensor *op) { return round_up(op->src[0]->ne[0], 16); }

    float setting(Setting index) const { return read_as<float>(op->op_params + index); }
    int64_t head_of(int64_t row) const { return (unit.first_head + row / head_rows) * group + row % group; }
    const Sight &sight_of(int64_t row) const { return unit.sights[row % head_rows / group]; }
    int64_t token_of(int64_t row) const { return (unit.first_token + row % head_rows / group) % op->ne[2]; }
    int64_t slice_of(int64_t row) const { return (unit.first_token + row % head_rows / group) / op->ne[2]; }

    Span span_of(const Strand &strand, int64_t start, int64_t first_token, int64_t tokens) const {
        const int64_t end_key = std::min<int64_t>(unit.end_key, strand.rows.size());
        return {strand, start, std::max<int64_t>(unit.first_key - start, 0), std::min(end_key - start, kChunkKeys), first_token * group, tokens * group};
    }

    void attend(const Span &span, const Parts &parts) const {
        const auto for_each_row = [&](auto visit) {
            for (int64_t first = span.first_row; first < rows(); first += head_rows) {
                for (int64_t row = first; row < first + span.rows; ++row) visit(row);
            }
        };
        if (span.first >= span.end) return for_each_row([&](int64_t row) { parts[row].weight = 0; });
        score(span);
        for_each_row([&](int64_t row) { weigh(span, row, parts[row]); });
        mix(span, parts);
        for_each_row([&](int64_t row) { spare_from_unseen(span, row, parts[row]); });
    }

    // Of the unit's first head. A slot beyond the keys that it sees is replaced by the nearest of those.
    void find_cells(const Span &span, const ggml_tensor *cache, int64_t slot, int count, const char **cells) const {
        const char *const first = row_of<char>(cache, 0, unit.first_head, span.strand.slice / (op->ne[3] / cache->ne[3]));
        const int64_t last = std::min<int64_t>(unit.end_key, span.strand.rows.size()) - 1;
        for (int i = 0; i < count; ++i) cells[i] = first + span.strand.rows[std::clamp(span.start + slot + i, unit.first_key, last)] * cache->nb[1];
    }

    // Calls `visit(slot, head, cells, ahead)` for each head of each kRunCells slots. `then` is read afterwards.
    template <class Visit>
    void for_each_run(const Span &span, const ggml_tensor *cache, const ggml_tensor *then, int64_t then_slot, Visit visit) const {
        for (int64_t slot = span.first / kStrip * kStrip; slot < span.end; slot += kRunCells) {
            const bool is_last = slot + kRunCells >= span.end;
            const ggml_tensor *next = is_last ? then : cache;
            const char *cells[kRunCells], *next_cell;
            find_cells(span, cache, slot, kRunCells, cells), find_cells(span, next, is_last ? then_slot : slot + kRunCells, 1, &next_cell);
            // The next run most often lies in consecutive cells.
            Ahead ahead(next_cell, 0, unit.heads * ggml_row_size(next->type, next->ne[0]), kRunCells, next->nb[1]);
            for (int64_t head = 0; head < unit.heads; ++head) visit(slot, head, cells, ahead);
        }
    }

    void score(const Span &span) const {
        for_each_run(span, k, v, span.first, [&](int64_t slot, int64_t head, Rows keys, Ahead &ahead) {
            const int64_t row = head * head_rows + span.first_row, stride = query_stride(op);
            const auto query = [&](int64_t r) { return queries + (row + r) * stride; };
            for (int64_t first = 0; first < std::min(kRunCells, span.end - slot); first += kStrip) {
                const Sums sums{scores + row * kScoreStride + slot + first, kScoreStride, false};
                multiply_keys({k->type, keys + first, head * k->nb[2], k->ne[0]}, span.rows, query, sums, spare, ahead);
            }
        });
    }

    // Turns a row's scores into weights, which are 0 for what it does not see.
    PYLLAMA_KERNEL void weigh(const Span &span, int64_t row, Part &part) const {
        float *const line = scores + row * kScoreStride;
        const int64_t from = span.first / kStrip * kStrip, to = round_up(span.end, kStrip);
        if (const float cap = setting(kSoftcap) * kLog2E) {
            for (int64_t i = from; i < to; i += kLanes) store(line + i, mul(scaled_tanh(load(line + i)), splat(cap)));
        }
        const Sight &sight = sight_of(row);
        const int64_t first = std::clamp(sight.first - span.start, from, to), end = std::clamp(sight.end - span.start, first, to);
        std::fill(line + from, line + first, -INFINITY), std::fill(line + end, line + to, -INFINITY);
        if (!sight.is_plain) {
            const uint16_t *mask = mask_row(op->src[3], slice_of(row), token_of(row));
            const Strand &own = unit.strands[sight.strand - unit.sights->strand];
            const float slope = slope_of(head_of(row)) * kLog2E;
            for (int64_t i = first; i < end; ++i) line[i] += slope * ggml_fp16_to_fp32(mask[own.columns[span.start + i]]);
        }
        Floats largest = splat(-FLT_MAX), weight = splat(0.0f);
        for (int64_t i = from; i < to; i += kLanes) largest = max(load(line + i), largest);
        largest = splat(part.largest = max_of(largest));
        for (int64_t i = from; i < to; i += kLanes) {
            const Floats weights = exp2(sub(load(line + i), largest));
            store(line + i, weights), weight = add(weight, weights);
        }
        part.weight = sum_of(weight);
    }

    void mix(const Span &span, const Parts &parts) const {
        for_each_run(span, v, k, kChunkKeys, [&](int64_t slot, int64_t head, Rows values, Ahead &ahead) {
            const int64_t row = head * head_rows + span.first_row, first = std::max(slot, span.first), count = std::min(slot + kRunCells, span.end) - first;
            const auto weights = [&](int64_t r) { return scores + (row + r) * kScoreStride + first; };
            const Sums sums{parts[row].values(), parts.stride(), first > span.first};
            multiply_values({v->type, values + (first - slot), head * v->nb[2], v->ne[0]}, count, span.rows, weights, sums, spare, ahead);
        });
    }

    // A weight of 0 does not hide a value that is not finite, so such a sum is made again from what the row sees.
    void spare_from_unseen(const Span &span, int64_t row, Part &part) const {
        const Sight &sight = sight_of(row);
        const int64_t first = std::max(sight.first - span.start, span.first), end = std::min(sight.end - span.start, span.end);
        if (first == span.first && end == span.end) return;
        Floats zeros = splat(0.0f);
        for (int64_t i = 0; i < v->ne[0]; i += kLanes) zeros = fma(load(part.values() + i), splat(0.0f), zeros);
        if (sum_of(zeros) == 0) return;
        for (int64_t slot = first; slot < end; ++slot) {
            const char *value;
            find_cells(span, v, slot, 1, &value);
            const auto weight = [&](int64_t) { return scores + row * kScoreStride + slot; };
            Ahead nothing(value, 0, 0, 0, 0);
            multiply_values({v->type, &value, row / head_rows * v->nb[2], v->ne[0]}, 1, 1, weight, {part.values(), 0, slot > first}, spare, nothing);
        }
    }

    // ALiBi's.
    float slope_of(int64_t head) const {
        const int64_t power = int64_t(1) << std::ilogb(op->ne[1]);
        const float steps = head < power ? float(head + 1) : float(head - power) + 0.5f;
        return std::exp2(-setting(kMaxBias) * steps / float(power));
    }

    const ggml_tensor *const op, *const k, *const v;
    const Unit &unit;
    const int64_t group, head_rows;  // query heads, and rows, for each of the cache's heads
    float *const spare, *const scores, *const queries;
};

}  // namespace
}  // namespace pyllama
