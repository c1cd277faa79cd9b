// The engine's GBNF sampler, under the watchdog. After an exception the sampler must be discarded.
#include <algorithm>
#include <cmath>

#include "logits.h"
#include "module.h"
#include "watchdog.h"

namespace {

constexpr double kSeconds = 3;

using Candidates = std::vector<llama_token_data>;

// 0 if the engine refuses the grammar.
Address create(Address vocab, const std::string &text, const std::string &root,
               const std::vector<std::string> &trigger_patterns, const std::vector<llama_token> &trigger_tokens) {
    std::vector<const char *> patterns;
    for (const auto &pattern : trigger_patterns) patterns.push_back(pattern.c_str());
    Watchdog watchdog(kSeconds);
    return reinterpret_cast<Address>(
        patterns.empty() && trigger_tokens.empty()
            ? llama_sampler_init_grammar(borrow<llama_vocab>(vocab), text.c_str(), root.c_str())
            : llama_sampler_init_grammar_lazy_patterns(borrow<llama_vocab>(vocab), text.c_str(), root.c_str(), patterns.data(),
                                                       patterns.size(), trigger_tokens.data(), trigger_tokens.size()));
}

// Returns how many are still possible.
size_t apply(Address grammar, Candidates &candidates) {
    llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
    Watchdog watchdog(kSeconds);
    llama_sampler_apply(borrow<llama_sampler>(grammar), &array);
    return std::count_if(candidates.begin(), candidates.end(), [](const auto &c) { return c.logit > -INFINITY; });
}

bool allows(Address grammar, llama_token token) {
    Candidates one{{token, 0, 0}};
    return apply(grammar, one);
}

void accept(Address grammar, llama_token token) {
    Watchdog watchdog(kSeconds);
    llama_sampler_accept(borrow<llama_sampler>(grammar), token);
}

// Testing a token is slow. If only the `enough` best allowed ones and the `others` can be picked, the
// likeliest are tested first, and those that were never reached are ruled out. 0 means test them all.
void mask(Address grammar, const py::buffer &row, size_t enough, const std::vector<llama_token> &others) {
    const Logits logits = view(row);
    py::gil_scoped_release release;
    Candidates tested;
    bool found = false;
    for (size_t count = 2 * enough; enough && !found && count < logits.size / 16; count *= 8) {
        tested = largest(logits, count);
        found = apply(grammar, tested) >= enough;
    }
    Candidates rest;
    for (llama_token id : others) rest.push_back({id, logits.values[id], 0});
    for (size_t id = 0; !found && id < logits.size; ++id) {
        if (logits.values[id] != -INFINITY) rest.push_back({static_cast<llama_token>(id), logits.values[id], 0});
    }
    if (!rest.empty()) apply(grammar, rest);
    std::fill_n(logits.values, logits.size, -INFINITY);
    for (const auto *group : {&tested, &rest}) {
        for (const auto &candidate : *group) logits.values[candidate.id] = candidate.logit;
    }
}

// One bit a token, the lowest first, and set if the token is allowed.
void apply_bitmask(const py::buffer &row, std::string_view bits) {
    const Logits logits = view(row);
    py::gil_scoped_release release;
    for (size_t first = 0; first < logits.size; first += 8) {
        const unsigned allowed = first / 8 < bits.size() ? static_cast<unsigned char>(bits[first / 8]) : 0;
        for (size_t id = first; allowed != 0xff && id < std::min(first + 8, logits.size); ++id) {
            if (!(allowed >> (id - first) & 1)) logits.values[id] = -INFINITY;
        }
    }
}

}  // namespace

void bind_grammar(py::module_ &module) {
    module.def("grammar_create", create, WithoutGil());
    module.def("grammar_allows", allows, WithoutGil());
    module.def("grammar_accept", accept, WithoutGil());
    module.def("grammar_mask", mask);
    module.def("apply_bitmask", apply_bitmask);
}
