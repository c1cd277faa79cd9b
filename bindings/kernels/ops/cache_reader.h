// Multiplies by kStrip of the cache's cells, whatever their type.
#pragma once

#include "float_panel.h"
#include "formats/floats.h"
#include "formats/small_blocks.h"

namespace pyllama {
namespace {

constexpr int64_t kRunCells = 64;  // whole strips, read together: enough to repay loading and storing the sums of their values

// One head of some cells.
struct Cells {
    ggml_type type;
    Rows rows;
    size_t at;
    int64_t columns;
};

// kStrip columns of each cell, as `Panel` gives them.
struct HalfLines {
    static constexpr size_t kLineBytes = 2 * kStrip;
    Rows rows;
    size_t at;

    HalfLines(const Cells &cells, int64_t column) : rows(cells.rows), at(cells.at + 2 * column) {}

    void read(int64_t line, Floats *out) const {
        const char *row = rows[line] + at;
        unrolled<kStripVectors>([&](auto v) { out[v] = load_halves(row + 2 * v * kLanes); });
    }
};

struct ByteLines {
    static constexpr size_t kLineBytes = kStrip * Q8_0::kBytes / Q8_0::kColumns;
    Rows rows;
    size_t block, codes;

    ByteLines(const Cells &cells, int64_t column)
        : rows(cells.rows), block(cells.at + column / Q8_0::kColumns * Q8_0::kBytes), codes(block + 2 + column % Q8_0::kColumns) {}

    void read(int64_t line, Floats *out) const {
        const char *row = rows[line];
        unrolled<kStripVectors>([&](auto v) {
            const char *start = row + v * kLanes / Q8_0::kColumns * Q8_0::kBytes;
            out[v] = mul(to_floats(load_bytes(start + codes + v * kLanes % Q8_0::kColumns)), splat_half(start + block));
        });
    }
};

// Calls `use(lines)` for a strip of the cells' columns, if there are lines that read them in place.
template <class Use>
bool with_lines(const Cells &cells, int64_t column, Use use) {
    if (column + kStrip > cells.columns) return false;
    if (cells.type == GGML_TYPE_F16) return use(HalfLines(cells, column)), true;
    if (cells.type == GGML_TYPE_Q8_0) return use(ByteLines(cells, column)), true;
    return false;
}

// Any type and width, as ggml reads it.
void widen(const Cells &cells, int64_t count, float *out, int64_t stride) {
    const ggml_to_float_t to_float = ggml_get_type_traits(cells.type)->to_float;
    for (int64_t i = 0; i < count; ++i, out += stride) {
        const char *row = cells.rows[i] + cells.at;
        to_float ? to_float(row, out, cells.columns) : void(std::memcpy(out, row, cells.columns * sizeof *out));
    }
}

constexpr int64_t spare_floats(int64_t value_width) { return std::max(2 * kPanelFloats, kRunCells * round_up(value_width, kStrip)); }

// Each of `count` queries times each key.
template <class Query>
void multiply_keys(const Cells &keys, int64_t count, Query query, Sums scores, float *spare, Ahead &ahead) {
    if (keys.type == GGML_TYPE_F16 && needs_no_panel<F16>(count, keys.columns)) {
        return multiply_turning<F16>(keys.rows, kStripVectors, keys.at, keys.columns, count, query, scores, ahead);
    }
    if (keys.type == GGML_TYPE_Q8_0 && needs_no_panel<Widened<Q8_0>>(count, keys.columns)) {
        return multiply_turning<Widened<Q8_0>>(keys.rows, kStripVectors, keys.at, keys.columns, count, query, scores, ahead);
    }
    for (int64_t column = 0; column < keys.columns; column += kPanelDepth, scores.are_begun = true) {
        const Cells part{keys.type, keys.rows, keys.at + ggml_row_size(keys.type, column), std::min(keys.columns - column, kPanelDepth)};
        switch (keys.type) {
            case GGML_TYPE_F16: turn<F16>(part.rows, part.at, part.columns, spare); break;
            case GGML_TYPE_Q8_0: turn<Widened<Q8_0>>(part.rows, part.at, part.columns, spare); break;
            case GGML_TYPE_Q4_0: turn<Widened<Q4_0>>(part.rows, part.at, part.columns, spare); break;
            default:
                const char *widened[kStrip];
                for (int key = 0; key < kStrip; ++key) widened[key] = reinterpret_cast<char *>(spare + kPanelFloats + key * kPanelDepth);
                widen(part, kStrip, spare + kPanelFloats, kPanelDepth);
                turn<F32>(widened, 0, part.columns, spare);
        }
        multiply(Panel{spare, kStrip}, part.columns, count, [&](int64_t r) { return query(r) + column; }, scores, ahead);
    }
}

// Adds the first `depth` values, by each of `count` rows of weights, to sums that are whole strips wide.
template <class Weights>
void multiply_values(const Cells &values, int64_t depth, int64_t count, Weights weights, Sums sums, float *spare, Ahead &ahead) {
    const int64_t width = round_up(values.columns, kStrip);
    int64_t column = 0;
    const auto multiply_strip = [&](const auto &lines) {
        if (count <= kFewInputs) return multiply(lines, depth, count, weights, sums, ahead);
        for (int64_t i = 0; i < depth; ++i) {
            Floats line[kStripVectors];
            lines.read(i, line);
            unrolled<kStripVectors>([&](auto v) { store(spare + i * kStrip + v * kLanes, line[v]); });
        }
        multiply(Panel{spare, kStrip}, depth, count, weights, sums, ahead);
    };
    while (with_lines(values, column, multiply_strip)) column += kStrip, sums.first += kStrip;
    if (column < width) widen(values, depth, spare, width);
    for (; column < width; column += kStrip, sums.first += kStrip) multiply(Panel{spare + column, width}, depth, count, weights, sums, ahead);
}

}  // namespace
}  // namespace pyllama
