// Runs the engine's samplers on a row of logits, showing them only the candidates that can matter.
#include <algorithm>
#include <array>
#include <cmath>
#include <deque>

#include "logits.h"
#include "module.h"

namespace {

using Candidates = std::vector<llama_token_data>;

// The engine's samplers misbehave on values that are not finite, and abort on an empty array.
void keep_possible(llama_token_data_array &array) {
    auto *begin = array.data, *end = begin + array.size;
    if (std::any_of(begin, end, [](const auto &c) { return !std::isfinite(c.logit); })) {
        if (std::any_of(begin, end, [](const auto &c) { return std::isnan(c.logit); })) {
            throw std::domain_error("the logits hold a NaN");
        }
        const bool certain = std::any_of(begin, end, [](const auto &c) { return c.logit == INFINITY; });
        end = std::remove_if(begin, end, [&](const auto &c) { return c.logit < INFINITY && (certain || c.logit == -INFINITY); });
        if (certain) std::for_each(begin, end, [](auto &c) { c.logit = 0; });
        array.size = end - begin;
    }
    if (array.size == 0) throw std::domain_error("every token is ruled out");
}

// A run of the engine's samplers. The first `edits` change only the logits of the `biased` tokens and
// of the last `window` accepted ones. If `head` is not 0, the next keeps only that many of the best.
// Those best are then among the edited tokens and the best of the rest, so no other is a candidate.
class Chain {
  public:
    Chain(const std::vector<Address> &stages, size_t edits, std::vector<llama_token> biased, size_t window, size_t head)
        : edits_(edits), biased_(std::move(biased)), window_(window), head_(head) {
        for (Address stage : stages) stages_.push_back(borrow<llama_sampler>(stage));
    }

    size_t size() const { return stages_.size(); }

    // The same chain, where it now stands, over clones of its samplers.
    Chain over(const std::vector<Address> &clones) const {
        Chain twin(clones, edits_, biased_, window_, head_);
        twin.recent_ = recent_;
        twin.picks_ = picks_;
        if (std::string_view(llama_sampler_name(stages_.back())) == "adaptive-p") twin.repeat_draws();
        return twin;
    }

    llama_token select(Logits logits) {
        const llama_token_data_array array = apply(logits);
        ++picks_[array.size > 1];
        if (array.selected < 0 || static_cast<size_t>(array.selected) >= array.size) {
            throw std::domain_error("no token was selected");
        }
        return array.data[array.selected].id;
    }

    // Writes the result back, with -inf for the tokens that were dropped.
    void filter(Logits logits) {
        const llama_token_data_array array = apply(logits);
        std::fill_n(logits.values, logits.size, -INFINITY);
        for (size_t i = 0; i < array.size; ++i) logits.values[array.data[i].id] = array.data[i].logit;
    }

    void accept(const std::vector<llama_token> &tokens) {
        for (llama_token token : tokens) {
            for (llama_sampler *stage : stages_) llama_sampler_accept(stage, token);
            recent_.push_back(token);
            if (recent_.size() > window_) recent_.pop_front();
        }
    }

    // How many of the best tokens can be picked, and which others. 0 means any.
    std::pair<size_t, std::vector<llama_token>> reach() const {
        std::vector<llama_token> edited = biased_;
        edited.insert(edited.end(), recent_.begin(), recent_.end());
        return {head_ ? head_ + edited.size() : 0, edited};
    }

  private:
    // That sampler's clone starts its random stream again. Picks that are not accepted only move it on.
    void repeat_draws() {
        for (size_t size = 1; size <= picks_.size(); ++size) {
            for (size_t pick = 0; pick < picks_[size - 1]; ++pick) {
                llama_token_data blanks[] = {{0, 0, 0}, {1, 0, 0}};
                llama_token_data_array array{blanks, size, -1, false};
                llama_sampler_apply(stages_.back(), &array);
                llama_sampler_accept(stages_.back(), 2);
            }
        }
    }

    llama_token_data_array apply(Logits logits) {
        head_ && head_ + biased_.size() + recent_.size() < logits.size / 16 ? gather_few(logits) : gather_all(logits);
        llama_token_data_array array{candidates_.data(), candidates_.size(), -1, false};
        for (size_t i = 0; i < stages_.size(); ++i) {
            if (i >= edits_) keep_possible(array);
            llama_sampler_apply(stages_[i], &array);
        }
        return array;
    }

    void gather_all(Logits logits) {
        candidates_.resize(logits.size);
        for (size_t id = 0; id < logits.size; ++id) candidates_[id] = {static_cast<llama_token>(id), logits.values[id], 0};
    }

    void gather_few(Logits logits) {
        auto [count, ids] = reach();
        for (const auto &candidate : largest(logits, count)) ids.push_back(candidate.id);
        // In order of id, as in a full array, so that ties fall the same way.
        std::sort(ids.begin(), ids.end());
        ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
        candidates_.clear();
        for (llama_token id : ids) {
            if (static_cast<size_t>(id) < logits.size) candidates_.push_back({id, logits.values[id], 0});
        }
    }

    std::vector<llama_sampler *> stages_;
    size_t edits_;
    std::vector<llama_token> biased_;
    size_t window_, head_;
    std::deque<llama_token> recent_;
    std::array<size_t, 2> picks_{};  // from one candidate, which may take no random number, and from more
    Candidates candidates_;
};

// The log of the softmax's denominator, and the `count` largest logits with their ids.
std::pair<float, std::vector<std::pair<llama_token, float>>> summarize(const py::buffer &row, size_t count) {
    const Logits logits = view(row);
    py::gil_scoped_release release;
    const Candidates best = largest(logits, std::max<size_t>(count, 1));
    if (best.empty()) throw std::domain_error("every logit is -inf");
    std::vector<std::pair<llama_token, float>> top;
    for (size_t i = 0; i < std::min(count, best.size()); ++i) top.emplace_back(best[i].id, best[i].logit);
    return {log_sum_exp(logits, best[0].logit), top};
}

template <auto method>
auto on_row(Chain &chain, const py::buffer &row) {
    const Logits logits = view(row);
    py::gil_scoped_release release;
    return (chain.*method)(logits);
}

}  // namespace

void bind_sampling(py::module_ &module) {
    py::class_<Chain>(module, "Chain", py::module_local())
        .def(py::init<const std::vector<Address> &, size_t, std::vector<llama_token>, size_t, size_t>())
        .def("__len__", &Chain::size)
        .def("over", &Chain::over)
        .def("select", on_row<&Chain::select>)
        .def("filter", on_row<&Chain::filter>)
        .def("reach", &Chain::reach)
        .def("accept", &Chain::accept);
    module.def("summarize", summarize);
}
