// Attention, cut into units: some consecutive tokens, and the query heads of some of the cache's heads.
#pragma once

#include <vector>

#include "strands.h"

namespace pyllama {

// Keys are summed in chunks, which are then folded in order. They begin at multiples of this position,
// whatever the batch, the window and the number of threads.
constexpr int64_t kChunkKeys = 256;

// The tokens of one strand, or of several that begin with the same cells, which are then read once.
struct Unit {
    const Strand *strands;
    int64_t strand_count, shared_keys;
    const Sight *sights;  // of its tokens
    int64_t first_token, tokens, first_head, heads;
    int64_t first_key, end_key;  // in the strands: all that its tokens see

    int64_t first_chunk() const { return (strands->origin + first_key) / kChunkKeys; }
    int64_t chunks() const { return end_key > first_key ? (strands->origin + end_key - 1) / kChunkKeys + 1 - first_chunk() : 0; }
    int64_t cost() const { return tokens * heads * (end_key - first_key); }
};

struct Units {
    // Plans a FLASH_ATTN_EXT for at least `wanted` tasks, if it can.
    void plan(const ggml_tensor *op, const Strands &strands, int64_t wanted);

    std::vector<Unit> whole;  // each is a task
    std::vector<Unit> split;  // too large for that: each of their chunks is one. At most `wanted`
    int64_t most_rows = 0;    // a row is one token's query for one head
};

}  // namespace pyllama
