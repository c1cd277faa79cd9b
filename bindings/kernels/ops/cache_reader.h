// Reads the cache's keys and values as floats.
#pragma once

#include "float_panel.h"
#include "formats/floats.h"
#include "formats/small_blocks.h"

namespace pyllama {
namespace {

// Writes `columns` floats from `at` in each of `count` rows.
PYLLAMA_KERNEL void widen_rows(ggml_type type, Rows rows, int64_t count, size_t at, int64_t columns, float *out, int64_t stride, Ahead &given) {
    Ahead ahead = given;
    const int64_t lines = columns / kCacheLine;  // half of a row of F16
    for (const auto end = rows + count; rows < end; ++rows, out += stride) {
        const char *row = *rows + at;
        ahead.fetch(lines);
        if (type == GGML_TYPE_F16 && columns % kLanes == 0) {
            for (int64_t i = 0; i < columns; i += kLanes) store(out + i, load_halves(row + 2 * i));
        } else if (type == GGML_TYPE_Q8_0) {
            for (int64_t i = 0; i < columns; i += Q8_0::kColumns, row += Q8_0::kBytes) {
                const Floats scale = half_of(splat(read_as<int32_t>(row)), 0);
                unrolled<Q8_0::kColumns / kLanes>([&](auto v) { store(out + i + v * kLanes, mul(to_floats(load_bytes(row + 2 + v * kLanes)), scale)); });
            }
        } else if (type == GGML_TYPE_F32) {
            std::memcpy(out, row, columns * sizeof *out);
        } else {
            ggml_get_type_traits(type)->to_float(row, out, columns);
        }
    }
    given = ahead;
}

// As `turn`, for any type. `spare` holds a panel too.
void turn_keys(ggml_type type, Rows rows, size_t at, int64_t columns, float *panel, float *spare, Ahead &ahead) {
    if (type == GGML_TYPE_F16) return turn<F16>(rows, at, columns, panel, ahead);
    if (type == GGML_TYPE_Q8_0) return turn<Widened<Q8_0>>(rows, at, columns, panel, ahead);
    if (type == GGML_TYPE_Q4_0) return turn<Widened<Q4_0>>(rows, at, columns, panel, ahead);
    const char *widened[kStrip];
    for (int key = 0; key < kStrip; ++key) widened[key] = reinterpret_cast<char *>(spare + key * kPanelDepth);
    widen_rows(type, rows, kStrip, at, columns, spare, kPanelDepth, ahead);
    turn<F32>(widened, 0, columns, panel, ahead);
}

}  // namespace
}  // namespace pyllama
