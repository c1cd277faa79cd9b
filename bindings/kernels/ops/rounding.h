// The inputs of a quantized product, rounded to 8 bits with a scale for each group.
#pragma once

#include <algorithm>

#include "graph/workshop.h"

namespace pyllama {
namespace {

constexpr int64_t kChunkColumns = 512;  // whole blocks of any format, and a panel of them fits in L1

template <int Size>
struct Rounded {
    int8_t codes[Size];
    float scale;
    int32_t start;  // see Dot
    float total;    // of its values, which meets the weights' offset

    Ints word(int i) const { return splat(read_as<int32_t>(codes + 4 * i)); }
};

template <class Group>
PYLLAMA_KERNEL void round_groups(const float *values, int64_t count, int zero, Rounded<Group::kSize> *out) {
    constexpr int kVectors = Group::kSize / kLanes;
    for (const auto *end = out + count; out < end; ++out, values += Group::kSize) {
        // Compared as integers, a NaN is the largest, and so becomes the scale.
        Ints largest = splat(0), sum = splat(0);
        unrolled<kVectors>([&](auto i) { largest = max(largest, Dot<Group::kIsSigned>::extents(load(values + i * kLanes))); });
        const int32_t bits = max_of(largest);
        const float scale = std::max(read_as<float>(&bits), 1e-30f) * (1.0f / 127);
        const Floats inverse = splat(1 / scale);
        unrolled<kVectors>([&](auto i) {
            const Ints codes = nearest(mul(load(values + i * kLanes), inverse));
            store_bytes(out->codes + i * kLanes, codes), sum = add(sum, codes);
        });
        out->scale = bits ? scale : 0;
        if constexpr (Group::kIsCentred) out->start = Dot<Group::kIsSigned>::start(sum, zero);
        if constexpr (Group::kHasOffset) out->total = out->scale * float(sum_of(sum));
    }
}

// They lie by chunk and then by input, which is the order in which a panel meets them.
template <class Group>
class RoundedInputs {
  public:
    static constexpr int64_t kChunkGroups = kChunkColumns / Group::kSize;

    static size_t bytes_for(const Groups &groups) {
        return groups.inputs.size() * ceil_div(groups.columns, kChunkColumns) * kChunkGroups * sizeof *first;
    }

    RoundedInputs(Workshop &workshop, char *memory, int zero)
        : first(reinterpret_cast<Rounded<Group::kSize> *>(memory)), count(workshop.groups.inputs.size()) {
        const int64_t columns = workshop.groups.columns, each = ceil_div(kTaskColumns, columns);
        workshop.crew.run(ceil_div(count, each), [&](int64_t task, int) {
            for (int64_t input = task * each; input < std::min(count, (task + 1) * each); ++input) {
                for (int64_t column = 0; column < columns; column += kChunkColumns) {
                    const int64_t groups = std::min(columns - column, kChunkColumns) / Group::kSize;
                    round_groups<Group>(workshop.groups.inputs[input] + column, groups, zero, at(input, column));
                }
            }
        });
    }

    Rounded<Group::kSize> *at(int64_t input, int64_t chunk_start) const {
        return first + (chunk_start / kChunkColumns * count + input) * kChunkGroups;
    }

  private:
    static constexpr int64_t kTaskColumns = 4096;

    Rounded<Group::kSize> *const first;
    const int64_t count;
};

}  // namespace
}  // namespace pyllama
