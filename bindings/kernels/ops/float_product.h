// F32, F16 or BF16 weights times inputs that are not rounded.
#pragma once

#include "float_panel.h"

namespace pyllama {
namespace {

template <class Format>
class FloatProduct {
  public:
    static void compute(Workshop &workshop, ggml_tensor *op) {
        Groups &groups = workshop.groups;
        groups.read(op);
        const Scratch scratch = workshop.scratch(0, sizeof(Own));
        workshop.crew.run(groups.cut(kStrip, kPassInputs, kTokens, workshop.tasks_wanted()), [&](int64_t task, int thread) {
            const Tile tile = groups.tile(task);
            if (needs_no_panel<Format>(tile.count, groups.columns)) return multiply_few(groups, tile);
            multiply_many(groups, tile, *reinterpret_cast<Own *>(scratch.of(thread)));
        });
    }

  private:
    static constexpr int64_t kTokens = 264;
    static constexpr size_t kSize = Format::kBytes / Format::kColumns;

    struct Own {
        float panel[kPanelFloats], sums[kTokens][kStrip];
    };

    static void multiply_few(const Groups &groups, const Tile &tile) {
        constexpr int kVectors = 2, kRows = kVectors * kLanes;  // with one, each sum would wait for the last
        for (int64_t row = tile.first_row; row < tile.end_row; row += kRows) {
            const auto rows = groups.addresses<kRows>(tile, row);
            const auto input = [&](int64_t t) { return groups.inputs[tile.tokens[t].input]; };
            Ahead ahead(rows[0], kRows * groups.row_stride, groups.columns * kSize, kRows, groups.row_stride);
            float sums[kFewInputs][kRows];
            multiply_turning<Format>(rows.data(), kVectors, 0, groups.columns, tile.count, input, {sums[0], kRows, false}, ahead);
            tile.write(row, sums);
        }
    }

    static void multiply_many(const Groups &groups, const Tile &tile, Own &own) {
        for (int64_t row = tile.first_row; row < tile.end_row; row += kStrip) {
            const auto rows = groups.addresses<kStrip>(tile, row);
            for (int64_t column = 0; column < groups.columns; column += kPanelDepth) {
                const int64_t depth = std::min(groups.columns - column, kPanelDepth);
                const size_t next = column + depth < groups.columns ? (column + depth) * kSize : kStrip * groups.row_stride;
                Ahead ahead(rows[0], next, kPanelDepth * kSize, kStrip, groups.row_stride);
                turn<Format>(rows.data(), column * kSize, depth, own.panel);
                const auto input = [&](int64_t t) { return groups.inputs[tile.tokens[t].input] + column; };
                multiply(Panel{own.panel, kStrip}, depth, tile.count, input, {own.sums[0], kStrip, column > 0}, ahead);
            }
            tile.write(row, own.sums);
        }
    }
};

}  // namespace
}  // namespace pyllama
