// The results of attending to chunks of keys, and how they are folded together.
#pragma once

#include <cfloat>

#include "exponential.h"
#include "graph/workshop.h"

namespace pyllama {
namespace {

// A row's attention to some keys, not yet normalized: this, and then a weighted sum of their values.
// Scores are in powers of two.
struct alignas(kCacheLine) Part {
    float largest, weight;  // of the scores, and the sum of 2^(score - largest)

    float *values() { return reinterpret_cast<float *>(this + 1); }
};

class Parts {
  public:
    Parts(char *memory, int64_t width) : memory(memory), width(width) {}

    static size_t bytes_each(int64_t width) { return sizeof(Part) + width * sizeof(float); }
    int64_t stride() const { return bytes_each(width) / sizeof(float); }
    Part &operator[](int64_t row) const { return *reinterpret_cast<Part *>(memory + row * bytes_each(width)); }

    void clear(int64_t row) const {
        (*this)[row] = {-FLT_MAX, 0};
        std::fill_n((*this)[row].values(), width, 0.0f);
    }

    void fold(int64_t row, Part &next) const {
        if (next.weight == 0) return;  // so that a chunk which the row does not see changes nothing
        Part &part = (*this)[row];
        const float largest = std::max(part.largest, next.largest), old = exp2(part.largest - largest), fresh = exp2(next.largest - largest);
        part = {largest, part.weight * old + next.weight * fresh};
        for (int64_t i = 0; i < width; i += kLanes) {
            store(part.values() + i, fma(load(next.values() + i), splat(fresh), mul(load(part.values() + i), splat(old))));
        }
    }

  private:
    char *const memory;
    const int64_t width;
};

}  // namespace
}  // namespace pyllama
