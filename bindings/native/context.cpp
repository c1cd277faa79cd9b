// Filling and running a batch.
#include <sys/stat.h>

#include <atomic>
#include <memory>

#include "mapped_weights.h"
#include "module.h"
#include "cpu_lease.h"

namespace {

// Set from any thread, and read by the engine after every node of the graph.
struct Flag {
    explicit Flag(bool suffices) : suffices(suffices) {}
    const bool suffices;
    std::atomic<bool> is_set{false};
};
using Flags = std::vector<std::shared_ptr<Flag>>;

bool should_stop(void *flags) {
    bool all_are_set = true;
    for (const auto &flag : *static_cast<const Flags *>(flags)) {
        if (flag->suffices && flag->is_set) return true;
        all_are_set &= flag->suffices || flag->is_set;
    }
    return all_are_set;
}

constexpr int kLostWeights = -100;  // beside llama_process's own results

int process(Address address, Address batch, int type, Flags flags) {
    struct Watch {
        llama_context *context;
        ~Watch() { llama_set_abort_callback(context, nullptr, nullptr); }
    } watch{borrow<llama_context>(address)};
    const CpuLease lease(watch.context);
    if (!flags.empty()) llama_set_abort_callback(watch.context, should_stop, &flags);
    const LostPages lost(llama_get_model(watch.context));
    const int status = llama_process(watch.context, llama_process_type(type), borrow<llama_batch_ext>(batch));
    return lost.were_read() ? kLostWeights : status;
}

void place(llama_batch_ext *batch, int index, llama_pos position, bool output) {
    if (index < 0) throw std::runtime_error("the batch refused an entry, with code " + std::to_string(index));
    const llama_pos positions[4] = {position, position, position, 0};  // M-RoPE reads all four
    llama_batch_ext_set_pos(batch, index, positions);
    llama_batch_ext_set_output_logits(batch, index, output);
}

// In both, the last `outputs` entries are the ones that give output.
void add_tokens(Address address, const std::vector<llama_token> &tokens, int seq, int position, size_t outputs) {
    auto *batch = borrow<llama_batch_ext>(address);
    for (size_t i = 0; i < tokens.size(); ++i) {
        place(batch, llama_batch_ext_add_token(batch, seq, tokens[i]), position++, i + outputs >= tokens.size());
    }
}

void add_embeddings(Address address, const py::buffer &matrix, int seq, int position, size_t outputs) {
    auto *batch = borrow<llama_batch_ext>(address);
    const py::buffer_info info = matrix.request();
    const size_t rows = info.shape.at(0), width = info.shape.at(1);
    for (size_t i = 0; i < rows; ++i) {
        const llama_embd row{static_cast<const float *>(info.ptr) + i * width, 1, width};
        place(batch, llama_batch_ext_add_embd(batch, seq, row), position++, i + outputs >= rows);
    }
}

// Moves the entries from `first` on to a grid: a row of four int32 positions for each.
void place_on_grid(Address batch, int first, const py::buffer &grid) {
    const py::buffer_info info = grid.request();
    for (int i = 0; i < info.shape.at(0); ++i) {
        llama_batch_ext_set_pos(borrow<llama_batch_ext>(batch), first + i, static_cast<const llama_pos *>(info.ptr) + 4 * i);
    }
}

// A scheduler's whole step.
int step(Address context, Address batch, const Runs &runs, Flags flags) {
    llama_batch_ext_clear(borrow<llama_batch_ext>(batch));
    for (const auto &[seq, tokens, outputs, start] : runs) add_tokens(batch, tokens, seq, start, outputs);
    return process(context, batch, LLAMA_PROCESS_TYPE_DECODE, std::move(flags));
}

// A view, valid until the context's next step.
py::memoryview logits(Address address, int index) {
    auto *context = borrow<llama_context>(address);
    float *row = llama_get_logits_ith(context, index);
    if (!row) throw std::runtime_error("the step gave no logits at index " + std::to_string(index));
    const py::ssize_t size = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    return py::memoryview::from_buffer(row, {size}, {static_cast<py::ssize_t>(sizeof(float))});
}

// A file's size and time of change. It is asked at every step, and os.fstat would let go of the GIL.
std::pair<int64_t, int64_t> file_stamp(int descriptor) {
#ifdef _WIN32
    struct _stat64 status;
    if (_fstat64(descriptor, &status)) return {-1, -1};
    return {status.st_size, status.st_mtime};
#else
    struct stat status;
    if (fstat(descriptor, &status)) return {-1, -1};
#ifdef __APPLE__
    const timespec changed = status.st_mtimespec;
#else
    const timespec changed = status.st_mtim;
#endif
    return {status.st_size, int64_t(uint64_t(changed.tv_sec) * 1000000000 + changed.tv_nsec)};
#endif
}

}  // namespace

void bind_context(py::module_ &module) {
    py::class_<Flag, std::shared_ptr<Flag>>(module, "Flag", py::module_local())
        .def(py::init<bool>(), py::arg("suffices") = false)
        .def("set", [](Flag &flag) { flag.is_set = true; });
    module.attr("LOST_WEIGHTS") = kLostWeights;
    module.def("forget_steps", LostPages::forget_other_threads);
    module.def("process", process, WithoutGil());
    module.def("step", step, WithoutGil());
    module.def("file_stamp", file_stamp);
    module.def("logits", logits);
    module.def("add_tokens", add_tokens);
    module.def("add_embeddings", add_embeddings);
    module.def("place_on_grid", place_on_grid);
}
