// Drafters that read a model's hidden states: MTP, EAGLE-3 and DFlash. Upstream's common/ drives them.
#include "cpu_lease.h"
#include "mapped_weights.h"
#include "module.h"
#include "speculative.h"

namespace {

class Head {
  public:
    Head(Address target_address, Address own_address, const std::string &kind, int longest)
        : target(borrow<llama_context>(target_address)), own(borrow<llama_context>(own_address)), batch(target),
          lag(kind == "draft-eagle3"), has_drafted(llama_n_seq_max(target)) {
        common_params_speculative params;
        params.types = {common_speculative_type_from_name(kind)};
        params.draft.ctx_tgt = target;
        params.draft.ctx_dft = own;
        params.draft.n_max = longest;
        params.draft.backend_sampling = false;
        driver.reset(common_speculative_init(params, has_drafted.size()));
        if (!driver) throw std::runtime_error("the engine has no drafter for " + kind);
    }

    // Just after the target's step over the same runs. If it fails, the head starts afresh.
    bool follow(const Runs &runs) {
        const CpuLease lease(target);
        const LostPages lost(llama_get_model(target));
        batch.clear();
        for (const auto &[seq, tokens, outputs, start] : runs) {
            for (size_t i = 0; i < tokens.size(); ++i) batch.add(tokens[i], start + i, seq, i + outputs >= tokens.size());
            cut(seq, start);
        }
        if (common_speculative_process(driver.get(), batch)) return true;
        for (size_t seq = 0; seq < has_drafted.size(); ++seq) forget(seq);
        return common_speculative_process(driver.get(), batch);
    }

    // The target took back all but the first `count` tokens of the run that was last followed.
    void keep(int seq, int count) {
        if (has_drafted.at(seq)) common_speculative_accept(driver.get(), seq, count - 1);
    }

    // What may follow `token`, which stands at `position` and has not been read yet.
    llama_tokens draft(int seq, llama_token token, int position) {
        const CpuLease lease(target);
        const LostPages lost(llama_get_model(target));
        const llama_tokens prompt;
        llama_tokens guesses;
        cut(seq, position);
        auto &wish = common_speculative_get_draft_params(driver.get(), seq);
        wish.drafting = true;
        wish.pos0 = position;
        wish.id_last = token;
        wish.prompt = &prompt;
        wish.result = &guesses;
        common_speculative_draft(driver.get());
        has_drafted[seq] = has_drafted[seq] || !guesses.empty();
        return guesses;
    }

    void forget(int seq) { cut(seq, 0); }
    void close() { driver.reset(); }

  private:
    // The engine refuses a gap, so a sequence that has fallen behind is emptied.
    void cut(int seq, int position) {
        llama_memory_t memory = llama_get_memory(own);
        const bool is_behind = llama_memory_seq_pos_max(memory, seq) + 1 + lag < position;
        llama_memory_seq_rm(memory, seq, is_behind ? 0 : position, -1);
    }

    llama_context *target, *own;
    common_batch batch;
    const int lag;  // EAGLE keeps each token at the position of the state before it
    std::vector<bool> has_drafted;  // until then, the driver aborts when told what was kept
    common_speculative_ptr driver;
};

}  // namespace

void bind_heads(py::module_ &module) {
    py::class_<Head>(module, "Head", py::module_local())
        .def(py::init<Address, Address, const std::string &, int>(), WithoutGil())
        .def("follow", &Head::follow, WithoutGil())
        .def("keep", &Head::keep)
        .def("draft", &Head::draft, WithoutGil())
        .def("forget", &Head::forget)
        .def("close", &Head::close);
}
