#include "units.h"

#include <algorithm>

#include "workshop.h"

namespace pyllama {
namespace {

constexpr int64_t kUnitRows = 192;  // enough to repay reading a key, and few enough to stay in L2

// A strand, and as many of the next as share most of their keys with it and fit in `most_tokens`.
Unit family_at(const Strand *first, const Strand *end, int64_t most_tokens) {
    Unit family{};
    family.strands = first, family.strand_count = 1, family.shared_keys = INT32_MAX;
    for (const Strand *next = first + 1; next < end && next->end_token - first->first_token <= most_tokens; ++next, ++family.strand_count) {
        const int64_t shared = std::min(family.shared_keys, next->shared_keys);
        if (shared < kChunkKeys || 2 * shared < int64_t(next->rows.size())) break;
        family.shared_keys = shared;
    }
    return family;
}

void find_keys(Unit &unit) {
    unit.first_key = INT32_MAX, unit.end_key = 0;
    for (const Sight *sight = unit.sights; sight < unit.sights + unit.tokens; ++sight) {
        if (sight->first == sight->end) continue;
        unit.first_key = std::min<int64_t>(unit.first_key, sight->first), unit.end_key = std::max<int64_t>(unit.end_key, sight->end);
    }
    unit.first_key = std::min(unit.first_key, unit.end_key);
}

}  // namespace

void Units::plan(const ggml_tensor *op, const Strands &strands, int64_t wanted) {
    const int64_t heads = op->src[1]->ne[2], group = op->src[0]->ne[2] / heads;
    int64_t total = 0;
    for (int64_t rows = kUnitRows;; rows /= 2) {
        const int64_t most_tokens = std::max<int64_t>(rows / group, 1);
        int64_t chunks = 0;
        whole.clear(), total = most_rows = 0;
        for (const Strand *strand = strands.all.data(), *end = strand + strands.all.size(); strand < end;) {
            Unit unit = family_at(strand, end, most_tokens);
            const int64_t first_token = strand->first_token, end_token = (strand += unit.strand_count)[-1].end_token;
            const int64_t tokens = std::min(most_tokens, end_token - first_token);
            // A cell's heads lie side by side, so a few tokens take them together.
            const int64_t each = ceil_div(heads, ceil_div(heads, most_tokens / tokens));
            most_rows = std::max(most_rows, tokens * each * group);
            for (unit.first_head = 0; unit.first_head < heads; unit.first_head += each) {
                for (unit.first_token = first_token; unit.first_token < end_token; unit.first_token += tokens) {
                    unit.heads = std::min(each, heads - unit.first_head), unit.tokens = std::min(tokens, end_token - unit.first_token);
                    unit.sights = &strands.sights[unit.first_token];
                    find_keys(unit);
                    whole.push_back(unit), total += unit.cost(), chunks += unit.chunks();
                }
            }
        }
        if (chunks >= wanted || most_tokens == 1) break;
    }
    const auto is_whole = [&](const Unit &unit) { return unit.chunks() < 2 || unit.cost() * wanted <= total; };
    const auto first_split = std::stable_partition(whole.begin(), whole.end(), is_whole);
    split.assign(first_split, whole.end()), whole.erase(first_split, whole.end());
}

}  // namespace pyllama
