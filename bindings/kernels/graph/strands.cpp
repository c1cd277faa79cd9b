#include "strands.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "llama-kv-cells.h"

namespace pyllama {
namespace {

// One slice's columns of the mask.
class Columns {
  public:
    Columns(const ggml_tensor *op, int64_t slice) : count(op->src[5] ? op->src[5]->ne[0] : op->src[1]->ne[1]) {
        if (op->src[5]) rows = static_cast<const int32_t *>(op->src[5]->data) + slice * count;
        // See engine/cell_positions.h.
        if (const ggml_tensor *input = rows ? op->src[5] : op->src[3]) cells = static_cast<const llama_kv_cells *>(input->extra);
    }

    int32_t row(int32_t column) const { return rows ? rows[column] : column; }

    // With no cache to ask, a strand's keys are taken to be a whole sequence.
    int64_t position(int32_t column) const { return cells ? cells->pos_get(row(column)) : 0; }

    bool has_positions() const { return cells; }

    bool is_before(int32_t a, int32_t b) const {
        if (!cells) return a < b;
        const auto first = position(a), second = position(b);
        if (first != second) return first < second;
        const auto &one = cells->ext_get(row(a)), &other = cells->ext_get(row(b));  // an image's patches
        return std::tie(one.y, one.x) < std::tie(other.y, other.x);
    }

    const int64_t count;

  private:
    const int32_t *rows = nullptr;
    const llama_kv_cells *cells = nullptr;
};

// Calls `visit` with each index at which two rows of a mask differ. Most are alike.
template <class Visit>
void for_each_difference(const uint16_t *a, const uint16_t *b, int64_t count, Visit visit) {
    constexpr int64_t kStride = 64;
    for (int64_t first = 0; first < count; first += kStride) {
        const int64_t end = std::min(first + kStride, count);
        if (!std::memcmp(a + first, b + first, (end - first) * sizeof *a)) continue;
        for (int64_t i = first; i < end; ++i) {
            if (a[i] != b[i]) visit(int32_t(i));
        }
    }
}

// Follows a slice from token to token, by what changes in the mask.
class Reader {
  public:
    Reader(const ggml_tensor *op, int64_t slice, std::vector<Strand> &strands)
        : columns(op, slice), slice(slice), strands(strands), nothing(columns.count, kHidden), index_of(columns.count, -1) {}

    Sight read(int64_t token, const uint16_t *mask) {
        if (!previous || !continues(mask)) start(token, mask);
        strands.back().end_token = token + 1;
        return {int32_t(strands.size()) - 1, sight.first, sight.end, !biased};
    }

  private:
    void start(int64_t token, const uint16_t *mask) {
        if (previous) {
            for (const int32_t column : strands.back().columns) index_of[column] = -1;
        }
        previous = nothing.data(), seen = biased = 0, sight = {};
        follow(mask);
        strands.push_back({slice, token, token, seen ? columns.position(fresh[0]) : 0, {}, {}});
        append_fresh();
    }

    // Whether each key that the token sees has the slot in this strand that it would have in one of its own.
    bool continues(const uint16_t *mask) {
        follow(mask);
        const Strand &strand = strands.back();
        const int64_t kept = seen - int64_t(fresh.size());
        if (!kept) return false;
        while (mask[strand.columns[sight.first]] == kHidden) ++sight.first;
        while (mask[strand.columns[sight.end - 1]] == kHidden) --sight.end;
        if (kept != sight.end - sight.first) return false;
        if (columns.has_positions() && columns.position(strand.columns[sight.first]) != strand.origin + sight.first) return false;
        if (fresh.empty()) return true;
        if (sight.end != int64_t(strand.columns.size()) || !columns.is_before(strand.columns.back(), fresh[0])) return false;
        append_fresh();
        return true;
    }

    void append_fresh() {
        Strand &strand = strands.back();
        for (const int32_t column : fresh) {
            index_of[column] = int32_t(strand.columns.size());
            strand.columns.push_back(column), strand.rows.push_back(columns.row(column));
        }
        sight.end = int32_t(strand.columns.size());
    }

    void follow(const uint16_t *mask) {
        fresh.clear();
        for_each_difference(previous, mask, columns.count, [&](int32_t column) {
            if (columns.row(column) < 0) return;
            const uint16_t before = previous[column], now = mask[column];
            seen += (now != kHidden) - (before != kHidden);
            biased += (now && now != kHidden) - (before && before != kHidden);
            if (now == kHidden) return;
            const int32_t index = index_of[column];
            if (index < 0) return fresh.push_back(column);
            sight.first = std::min(sight.first, index), sight.end = std::max(sight.end, index + 1);
        });
        previous = mask;
        const auto in_order = [&](int32_t a, int32_t b) { return columns.is_before(a, b); };
        if (!std::is_sorted(fresh.begin(), fresh.end(), in_order)) std::stable_sort(fresh.begin(), fresh.end(), in_order);
    }

    const Columns columns;
    const int64_t slice;
    std::vector<Strand> &strands;
    const std::vector<uint16_t> nothing;
    const uint16_t *previous = nullptr;
    std::vector<int32_t> index_of, fresh;  // each column's place in the strand, and those that have none yet
    int64_t seen = 0, biased = 0;
    Sight sight{};
};

}  // namespace

Strands::Strands(const ggml_tensor *op) {
    const ggml_tensor *queries = op->src[0], *mask = op->src[3];
    const std::vector<uint16_t> open(mask ? 0 : op->src[1]->ne[1]);
    for (int64_t slice = 0; slice < queries->ne[3]; ++slice) {
        Reader reader(op, slice, all);
        for (int64_t token = 0; token < queries->ne[1]; ++token) {
            sights.push_back(reader.read(int64_t(sights.size()), mask ? mask_row(mask, slice, token) : open.data()));
        }
    }
    const bool has_one_cache = op->src[1]->ne[3] == 1 && op->src[2]->ne[3] == 1;
    for (size_t i = 1; i < all.size() && has_one_cache; ++i) {
        const std::vector<int32_t> &before = all[i - 1].rows, &rows = all[i].rows;
        if (all[i].origin != all[i - 1].origin) continue;
        all[i].shared_keys = std::mismatch(rows.begin(), rows.end(), before.begin(), before.end()).first - rows.begin();
    }
}

}  // namespace pyllama
