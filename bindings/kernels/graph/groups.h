// Any product, as groups of tokens that meet the same matrix. A dense product is one group, and a
// mixture has one for each expert that was chosen.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "ggml.h"

namespace pyllama {

struct Token {
    int64_t input;  // an index into `Groups::inputs`: several experts may read the same
    float *output;
};

// Some rows of a matrix, times some tokens.
struct Tile {
    const char *weights;  // of row 0
    int64_t first_row, end_row;
    const Token *tokens;
    int64_t count;

    // Writes each token's sums, from `row` and as far as the tile goes.
    template <int Rows>
    void write(int64_t row, const float (*sums)[Rows]) const {
        if (row + Rows <= end_row) {
            for (int64_t t = 0; t < count; ++t) std::memcpy(tokens[t].output + row, sums[t], sizeof *sums);
        } else {
            for (int64_t t = 0; t < count; ++t) std::copy_n(sums[t], end_row - row, tokens[t].output + row);
        }
    }
};

class Groups {
  public:
    // Reads a MUL_MAT or a MUL_MAT_ID.
    void read(ggml_tensor *op);

    // Cuts the work into at least `wanted` tiles if it can, at multiples of `row_step`. Returns how many.
    int64_t cut(int64_t row_step, int64_t token_step, int64_t most_tokens, int64_t wanted);
    Tile tile(int64_t index) const;

    // Past the tile's end, its last row is repeated.
    template <int Count>
    std::array<const char *, Count> addresses(const Tile &tile, int64_t row) const {
        std::array<const char *, Count> starts;
        for (int i = 0; i < Count; ++i) starts[i] = tile.weights + std::min(row + i, tile.end_row - 1) * row_stride;
        return starts;
    }

    std::vector<const float *> inputs;
    int64_t rows = 0, columns = 0;
    size_t row_stride = 0;

  private:
    struct Group {
        const char *weights;
        int64_t first, count;
    };

    void read_dense(ggml_tensor *op);
    void read_mixture(ggml_tensor *op);

    std::vector<Token> tokens;
    std::vector<Group> groups, parts;
    int64_t span = 0, spans = 0;  // rows in a tile, and tiles in a part
};

}  // namespace pyllama
