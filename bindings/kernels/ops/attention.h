// FLASH_ATTN_EXT. Its scratch memory depends on the number of threads, and not on that of keys.
#pragma once

#include "attention_chunk.h"

namespace pyllama {
namespace {

class Attention {
  public:
    static void compute(Workshop &workshop, ggml_tensor *op) {
        const Strands &strands = workshop.strands_for(op);
        workshop.units.plan(op, strands, workshop.tasks_wanted());
        const Attention attention(workshop, op);
        attention.compute_whole_units();
        attention.compute_split_units();
    }

  private:
    static constexpr int64_t kFoldRows = 8;

    struct Piece {
        int64_t unit, chunk;
    };

    Attention(Workshop &workshop, const ggml_tensor *op)
        : crew(workshop.crew), op(op), units(workshop.units), width(UnitAttention::padded_width(op)),
          parts_bytes(units.most_rows * Parts::bytes_each(width)), wave_size(units.split.empty() ? 0 : 4 * workshop.tasks_wanted()),
          scratch(workshop.scratch((units.split.size() + wave_size) * parts_bytes, 2 * parts_bytes + UnitAttention::bytes_for(op, units.most_rows))) {}

    Parts parts(char *memory, int64_t index) const { return {memory + index * parts_bytes, width}; }
    UnitAttention work_on(const Unit &unit, int thread) const { return {op, unit, scratch.of(thread) + 2 * parts_bytes}; }

    void compute_whole_units() const {
        crew.run(units.whole.size(), [&](int64_t task, int thread) {
            const Unit &unit = units.whole[task];
            const UnitAttention work = work_on(unit, thread);
            const Parts total = parts(scratch.of(thread), 0), next = parts(scratch.of(thread), 1);
            work.read_queries();
            for (int64_t row = 0; row < work.rows(); ++row) total.clear(row);
            for (int64_t chunk = 0; chunk < unit.chunks(); ++chunk) {
                work.attend(unit.first_chunk() + chunk, next);
                for (int64_t row = 0; row < work.rows(); ++row) total.fold(row, next[row]);
            }
            for (int64_t row = 0; row < work.rows(); ++row) work.write(row, total[row]);
        });
    }

    void compute_split_units() const {
        std::vector<Piece> wave;
        for (int64_t unit = 0; unit < int64_t(units.split.size()); ++unit) {
            for (int64_t chunk = 0; chunk < units.split[unit].chunks(); ++chunk) {
                wave.push_back({unit, chunk});
                if (int64_t(wave.size()) == wave_size) compute_wave(wave), wave.clear();
            }
        }
        if (!wave.empty()) compute_wave(wave);
    }

    // Shared memory holds the wave's parts, and then each split unit's total.
    void compute_wave(const std::vector<Piece> &wave) const {
        crew.run(wave.size(), [&](int64_t task, int thread) {
            const Unit &unit = units.split[wave[task].unit];
            const UnitAttention work = work_on(unit, thread);
            work.read_queries();
            work.attend(unit.first_chunk() + wave[task].chunk, parts(scratch.shared, task));
        });
        const int64_t folds = ceil_div(units.most_rows, kFoldRows);
        crew.run((wave.back().unit + 1 - wave[0].unit) * folds, [&](int64_t task, int thread) {
            const int64_t index = wave[0].unit + task / folds, first = task % folds * kFoldRows;
            const UnitAttention work = work_on(units.split[index], thread);
            const Parts total = parts(scratch.shared, wave_size + index);
            for (size_t piece = 0; piece < wave.size(); ++piece) {
                if (wave[piece].unit != index) continue;
                for (int64_t row = first; row < std::min(first + kFoldRows, work.rows()); ++row) {
                    if (wave[piece].chunk == 0) total.clear(row);
                    total.fold(row, parts(scratch.shared, piece)[row]);
                    if (wave[piece].chunk + 1 == units.split[index].chunks()) work.write(row, total[row]);
                }
            }
        });
    }

    Crew &crew;
    const ggml_tensor *const op;
    const Units &units;
    const int64_t width;
    const size_t parts_bytes;
    const int64_t wave_size;
    const Scratch scratch;
};

}  // namespace
}  // namespace pyllama
