// F32, F16 or BF16 weights times inputs that are not rounded.
#pragma once

#include "float_panel.h"

namespace pyllama {
namespace {

template <class Format>
void float_product(Workshop &workshop, ggml_tensor *op) {
    constexpr int64_t kTokens = 132;
    constexpr size_t kSize = Format::kBytes / Format::kColumns;
    struct Own {
        float panel[kPanelFloats], sums[kTokens][kStrip];
    };

    Groups &groups = workshop.groups;
    groups.read(op);
    const Scratch scratch = workshop.scratch(0, sizeof(Own));
    workshop.crew.run(groups.cut(kStrip, kPassRows, kTokens, workshop.tasks_wanted()), [&](int64_t task, int thread) {
        Own &own = *reinterpret_cast<Own *>(scratch.of(thread));
        const Tile tile = groups.tile(task);
        for (int64_t row = tile.first_row; row < tile.end_row; row += kStrip) {
            const auto rows = groups.addresses<kStrip>(tile, row);
            int64_t column = 0;
            do {  // with no columns, the sums are still zeroed
                const int64_t depth = std::min(groups.columns - column, kPanelDepth);
                const size_t next = column + depth < groups.columns ? (column + depth) * kSize : kStrip * groups.row_stride;
                Ahead ahead(rows[0], next, kPanelDepth * kSize, kStrip, groups.row_stride);
                turn<Format>(rows.data(), column * kSize, depth, own.panel, ahead);
                const auto input = [&](int64_t t) { return groups.inputs[tile.tokens[t].input] + column; };
                multiply({own.panel, kStrip, depth}, tile.count, input, {own.sums[0], kStrip, column > 0}, ahead);
            } while ((column += kPanelDepth) < groups.columns);
            tile.write(row, own.sums);
        }
    });
}

}  // namespace
}  // namespace pyllama
