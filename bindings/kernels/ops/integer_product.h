// Quantized weights times rounded inputs, with a lane for each row.
//
// A few tokens meet each group as it is unpacked. For more, a panel is unpacked once and they pass over
// it. Either way each sum takes its groups in order, through `add_group`, so the bits are the same.
#pragma once

#include "ahead.h"
#include "rounding.h"

namespace pyllama {
namespace {

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
constexpr int kPassTokens = kRegisters == 32 ? 6 : 4;
constexpr int kFewTokens = kRegisters / 4;  // so many sums and products fit beside a group's codes
constexpr int64_t kTileTokens = 264;

template <class Group>
inline Ints start_of(const Rounded<Group::kSize> &input) { return splat(Group::kIsCentred ? input.start : 0); }

template <class Group>
inline Floats add_group(Floats sum, Ints products, Floats scale, Floats offset, const Rounded<Group::kSize> &input) {
    sum = fma(Dot<Group::kIsSigned>::finish(products), mul(scale, splat(input.scale)), sum);
    if constexpr (Group::kHasOffset) sum = fma(offset, splat(input.total), sum);
    settle(sum);
    return sum;
}

// Calls `take` for each group of some columns, with codes that are ready for Dot.
template <class Format, class Take>
inline void unpack(Rows rows, int64_t column, int64_t columns, Stream *ahead, Take take) {
    using Group = typename Format::Group;
    const auto take_ready = [&](auto code, Floats scale, Floats offset) {
        if (ahead) ahead->fetch(kLanes * Format::kBytes / (Format::kColumns / Group::kSize));
        Ints codes[Group::kWords];
        unrolled<Group::kWords>([&](auto i) { codes[i] = Dot<Group::kIsSigned>::ready(code(i)); });
        take(codes, scale, offset);
    };
    const size_t first = column / Format::kColumns * Format::kBytes, end = first + columns / Format::kColumns * Format::kBytes;
    for (size_t at = first; at < end; at += Format::kBytes) Format::unpack(rows, at, take_ready);
}

template <class Group>
struct PanelGroup {
    Ints codes[Group::kWords][kPanelVectors];
    Floats scales[kPanelVectors], offsets[Group::kHasOffset ? kPanelVectors : 1];
};

template <class Group, int Tokens>
PYLLAMA_KERNEL void pass_over(const PanelGroup<Group> *panel, int64_t groups, const Rounded<Group::kSize> *const *inputs, float *out,
                              bool is_begun, Stream &given, size_t bytes_each) {
    Stream ahead = given;
    Floats sums[Tokens * kPanelVectors];
    unrolled<Tokens * kPanelVectors>([&](auto i) { sums[i] = is_begun ? load(out + i * kLanes) : splat(0.0f); });
    for (int64_t g = 0; g < groups; ++g) {
        const PanelGroup<Group> &group = panel[g];
        ahead.fetch(bytes_each);
        Ints products[Tokens][kPanelVectors];
        unrolled<Group::kWords>([&](auto i) {
            Ints codes[kPanelVectors];
            unrolled<kPanelVectors>([&](auto v) { settle(codes[v] = group.codes[i][v]); });  // or each token would load them again
            unrolled<Tokens>([&](auto t) {
                unrolled<kPanelVectors>([&](auto v) {
                    const Ints before = i == 0 ? start_of<Group>(inputs[t][g]) : products[t][v];
                    products[t][v] = Dot<Group::kIsSigned>::step(before, codes[v], inputs[t][g].word(i));
                });
            });
        });
        unrolled<Tokens>([&](auto t) {
            unrolled<kPanelVectors>([&](auto v) {
                Floats &sum = sums[t * kPanelVectors + v];
                sum = add_group<Group>(sum, products[t][v], group.scales[v], group.offsets[Group::kHasOffset * v], inputs[t][g]);
            });
        });
    }
    unrolled<Tokens * kPanelVectors>([&](auto i) { store(out + i * kLanes, sums[i]); });
    given = ahead;
}

template <class Format>
class IntegerProduct {
  public:
    static void compute(Workshop &workshop, ggml_tensor *op) {
        Groups &groups = workshop.groups;
        groups.read(op);
        const Scratch scratch = workshop.scratch(Inputs::bytes_for(groups), sizeof(Own));
        const IntegerProduct product(groups, Inputs(workshop, scratch.shared, Format::kZero));
        const int64_t row_step = groups.inputs.size() <= kFewTokens ? kLanes : kPanelRows;
        workshop.crew.run(groups.cut(row_step, kPassTokens, kTileTokens, workshop.tasks_wanted()), [&](int64_t task, int thread) {
            const Tile tile = groups.tile(task);
            if (tile.count == 1) return product.multiply_few<1>(tile);
            if (tile.count == 2) return product.multiply_few<2>(tile);
            if (tile.count <= 4) return product.multiply_few<4>(tile);
            if (tile.count <= kFewTokens) return product.multiply_few<kFewTokens>(tile);
            product.multiply_many(tile, *reinterpret_cast<Own *>(scratch.of(thread)));
        });
    }

  private:
    using Group = typename Format::Group;
    using Inputs = RoundedInputs<Group>;
    using Input = Rounded<Group::kSize>;

    struct Own {
        PanelGroup<Group> panel[Inputs::kChunkGroups];
        float sums[kTileTokens][kPanelRows];
    };

    IntegerProduct(const Groups &groups, const Inputs &inputs) : groups(groups), inputs(inputs) {}

    // The tile's last token stands in for those that it lacks.
    template <int Tokens>
    PYLLAMA_KERNEL void multiply_few(const Tile &tile) const {
        for (int64_t row = tile.first_row; row < tile.end_row; row += kLanes) {
            const auto rows = groups.addresses<kLanes>(tile, row);
            Stream ahead(rows[0], kLanes * groups.row_stride);
            Floats sums[Tokens] = {};
            for (int64_t column = 0; column < groups.columns; column += kChunkColumns) {
                const Input *chunks[Tokens];
                unrolled<Tokens>([&](auto t) { chunks[t] = inputs.at(tile.tokens[std::min<int64_t>(t, tile.count - 1)].input, column); });
                int64_t g = 0;
                unpack<Format>(rows.data(), column, width_at(column), &ahead, [&](const Ints *codes, Floats scale, Floats offset) {
                    Ints products[Tokens];
                    unrolled<Tokens>([&](auto t) { products[t] = start_of<Group>(chunks[t][g]); });
                    unrolled<Group::kWords * Tokens>([&](auto n) {  // the tokens take turns, so that no step waits for the last
                        constexpr int i = n / Tokens, t = n % Tokens;
                        products[t] = step_once<Group::kIsSigned>(products[t], codes[i], chunks[t][g].codes + 4 * i);
                    });
                    unrolled<Tokens>([&](auto t) { sums[t] = add_group<Group>(sums[t], products[t], scale, offset, chunks[t][g]); });
                    ++g;
                });
            }
            float out[Tokens][kLanes];
            unrolled<Tokens>([&](auto t) { store(out[t], sums[t]); });
            tile.write(row, out);
        }
    }

    void multiply_many(const Tile &tile, Own &own) const {
        for (int64_t row = tile.first_row; row < tile.end_row; row += kPanelRows) {
            const auto rows = groups.addresses<kPanelRows>(tile, row);
            Stream ahead(rows[0], kPanelRows * groups.row_stride);
            const size_t share = ceil_div(kPanelRows * Format::kBytes * Group::kSize / Format::kColumns, ceil_div(tile.count, kPassTokens));
            for (int64_t column = 0; column < groups.columns; column += kChunkColumns) {
                const int64_t width = width_at(column);
                for (int v = 0; v < kPanelVectors; ++v) fill(own.panel, v, rows.data() + v * kLanes, column, width);
                for (int64_t first = 0; first < tile.count; first += kPassTokens) {
                    with_constant<kPassTokens>(tile.count - first, [&](auto tokens) {
                        const Input *chunks[tokens];
                        for (int t = 0; t < tokens; ++t) chunks[t] = inputs.at(tile.tokens[first + t].input, column);
                        if (column + width == groups.columns) {
                            for (int t = 0; t < tokens; ++t) Stream(reinterpret_cast<char *>(tile.tokens[first + t].output + row), 0).fetch(sizeof *own.sums);
                        }
                        pass_over<Group, tokens>(own.panel, width / Group::kSize, chunks, own.sums[first], column > 0, ahead, share);
                    });
                }
            }
            tile.write(row, own.sums);
        }
    }

    PYLLAMA_KERNEL static void fill(PanelGroup<Group> *panel, int v, Rows rows, int64_t column, int64_t width) {
        unpack<Format>(rows, column, width, nullptr, [&](const Ints *codes, Floats scale, Floats offset) {
            unrolled<Group::kWords>([&](auto i) { panel->codes[i][v] = codes[i]; });
            if constexpr (Group::kHasOffset) panel->offsets[v] = offset;
            panel++->scales[v] = scale;
        });
    }

    int64_t width_at(int64_t column) const { return std::min(groups.columns - column, kChunkColumns); }

    const Groups &groups;
    const Inputs inputs;
};

}  // namespace
}  // namespace pyllama
