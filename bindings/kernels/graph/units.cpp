#include "units.h"

#include <algorithm>

#include "workshop.h"

namespace pyllama {
namespace {

constexpr int64_t kUnitRows = 192;  // enough to repay reading a key, and few enough to stay in L2

Unit unit_of(const Strand &strand, const Sight *sights, int64_t first_token, int64_t tokens) {
    Unit unit{&strand, sights + first_token, first_token, tokens, 0, 0, INT32_MAX, 0};
    for (const Sight *sight = unit.sights; sight < unit.sights + tokens; ++sight) {
        if (sight->first == sight->end) continue;
        unit.first_key = std::min<int64_t>(unit.first_key, sight->first), unit.end_key = std::max<int64_t>(unit.end_key, sight->end);
    }
    unit.first_key = std::min(unit.first_key, unit.end_key);
    return unit;
}

}  // namespace

void Units::plan(const ggml_tensor *op, const Strands &strands, int64_t wanted) {
    const int64_t heads = op->src[1]->ne[2], group = op->src[0]->ne[2] / heads;
    int64_t total = 0;
    for (int64_t rows = kUnitRows;; rows /= 2) {
        int64_t chunks = 0;
        whole.clear(), total = most_rows = 0;
        for (const Strand &strand : strands.all) {
            const Sight *sights = strands.sights.data() + strand.slice * op->src[0]->ne[1];
            const int64_t count = strand.end_token - strand.first_token, tokens = std::clamp<int64_t>(rows / group, 1, count);
            // A cell's heads lie side by side, so a few tokens take them together.
            const int64_t each = ceil_div(heads, ceil_div(heads, std::max<int64_t>(rows / (group * tokens), 1)));
            most_rows = std::max(most_rows, tokens * each * group);
            for (int64_t head = 0; head < heads; head += each) {
                for (int64_t token = strand.first_token; token < strand.end_token; token += tokens) {
                    Unit &unit = whole.emplace_back(unit_of(strand, sights, token, std::min(tokens, strand.end_token - token)));
                    unit.first_head = head, unit.heads = std::min(each, heads - head);
                    total += unit.cost(), chunks += unit.chunks();
                }
            }
        }
        if (chunks >= wanted || rows <= group) break;
    }
    const auto is_whole = [&](const Unit &unit) { return unit.chunks() < 2 || unit.cost() * wanted <= total; };
    const auto first_split = std::stable_partition(whole.begin(), whole.end(), is_whole);
    split.assign(first_split, whole.end()), whole.erase(first_split, whole.end());
}

}  // namespace pyllama
