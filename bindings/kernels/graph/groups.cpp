#include "groups.h"

#include <algorithm>

#include "workshop.h"

namespace pyllama {
namespace {

constexpr int64_t kTileProducts = 1 << 17;  // enough to hide the cost of taking a task

}  // namespace

void Groups::read(ggml_tensor *op) {
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    columns = weights->ne[0], rows = weights->ne[1], row_stride = weights->nb[1];
    inputs.clear(), tokens.clear(), groups.clear();
    for (int64_t i3 = 0; i3 < input->ne[3]; ++i3) {
        for (int64_t i2 = 0; i2 < input->ne[2]; ++i2) {
            for (int64_t i1 = 0; i1 < input->ne[1]; ++i1) inputs.push_back(row_of<float>(input, i1, i2, i3));
        }
    }
    op->op == GGML_OP_MUL_MAT ? read_dense(op) : read_mixture(op);
}

void Groups::read_dense(ggml_tensor *op) {
    const ggml_tensor *weights = op->src[0];
    for (int64_t i3 = 0; i3 < op->ne[3]; ++i3) {
        for (int64_t i2 = 0; i2 < op->ne[2]; ++i2) {
            const char *matrix = row_of<char>(weights, 0, i2 * weights->ne[2] / op->ne[2], i3 * weights->ne[3] / op->ne[3]);
            if (groups.empty() || groups.back().weights != matrix) groups.push_back({matrix, int64_t(tokens.size()), 0});
            groups.back().count += op->ne[1];
            for (int64_t i1 = 0; i1 < op->ne[1]; ++i1) tokens.push_back({int64_t(tokens.size()), row_of<float>(op, i1, i2, i3)});
        }
    }
}

void Groups::read_mixture(ggml_tensor *op) {
    const ggml_tensor *weights = op->src[0], *choices = op->src[2];
    const int64_t experts = weights->ne[2], inputs_each = op->src[1]->ne[1];
    const auto for_each_choice = [&](auto visit) {
        for (int64_t token = 0; token < choices->ne[1]; ++token) {
            for (int64_t slot = 0; slot < choices->ne[0]; ++slot) {
                const int32_t expert = *reinterpret_cast<int32_t *>(row_of<char>(choices, token, 0) + slot * choices->nb[0]);
                visit(expert >= 0 && expert < experts ? &groups[expert] : nullptr,
                      Token{token * inputs_each + slot % inputs_each, row_of<float>(op, slot, token)});
            }
        }
    };
    for (int64_t expert = 0; expert < experts; ++expert) groups.push_back({row_of<char>(weights, 0, expert), 0, 0});
    for_each_choice([&](Group *group, Token token) { group ? void(++group->count) : void(std::fill_n(token.output, rows, 0.0f)); });
    int64_t total = 0;
    for (Group &group : groups) group.first = total, total += group.count, group.count = 0;
    tokens.resize(total);
    for_each_choice([&](Group *group, Token token) {
        if (group) tokens[group->first + group->count++] = token;
    });
}

int64_t Groups::cut(int64_t row_step, int64_t token_step, int64_t most_tokens, int64_t wanted) {
    const int64_t steps = ceil_div(rows, row_step);
    for (;; most_tokens /= 2) {
        parts.clear();
        for (const Group &group : groups) {
            if (!group.count) continue;
            const int64_t each = round_up(ceil_div(group.count, ceil_div(group.count, most_tokens)), token_step);
            for (int64_t at = 0; at < group.count; at += each) parts.push_back({group.weights, group.first + at, std::min(each, group.count - at)});
        }
        if (int64_t(parts.size()) * steps >= wanted || most_tokens < 4 * token_step) break;
    }
    if (parts.empty()) return 0;
    const int64_t count = parts.size(), step_products = std::max<int64_t>(row_step * columns * int64_t(tokens.size()) / count, 1);
    span = row_step * std::max<int64_t>(std::min(kTileProducts / step_products, count * steps / wanted), 1);
    spans = ceil_div(rows, span);
    return count * spans;
}

Tile Groups::tile(int64_t index) const {
    const Group &part = parts[index / spans];
    const int64_t first_row = index % spans * span;
    return {part.weights, first_row, std::min(first_row + span, rows), tokens.data() + part.first, part.count};
}

}  // namespace pyllama
