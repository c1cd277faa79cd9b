// Who attends to what, read once from a mask for all the layers that use it.
//
// The engine lists keys in the order of their cells, which depends on what the cache held before.
// Sums of floats depend on their order, so here they are put in the order of their positions.
#pragma once

#include <cstdint>
#include <vector>

#include "ggml.h"

namespace pyllama {

// Consecutive tokens of one sequence, and every key that any of them sees.
struct Strand {
    int64_t slice;
    int64_t first_token, end_token;  // counted through all the slices
    int64_t origin;  // the position of the first key
    std::vector<int32_t> rows, columns;  // of each key: in the cache, and in the mask
    int64_t shared_keys = 0;  // the first so many are also those of the strand before
};

// The run of its strand's keys that a token sees.
struct Sight {
    int32_t strand;
    int32_t first, end;
    bool is_plain;  // the mask adds nothing to their scores
};

struct Strands {
    // Reads a FLASH_ATTN_EXT.
    explicit Strands(const ggml_tensor *op);

    std::vector<Strand> all;
    std::vector<Sight> sights;  // of each token
};

constexpr uint16_t kHidden = 0xfc00;  // -inf, as a mask holds it

inline const uint16_t *mask_row(const ggml_tensor *mask, int64_t slice, int64_t token) {
    return reinterpret_cast<const uint16_t *>(static_cast<const char *>(mask->data) + token * mask->nb[1] + slice % mask->ne[3] * mask->nb[3]);
}

}  // namespace pyllama
