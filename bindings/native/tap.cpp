// An eval callback that copies named tensors out of a step's graph. The engine's own switch for a
// layer's input aborts on most architectures, whereas a name that never comes is only not counted.
#include <algorithm>

#include "module.h"

namespace {

class Tap {
  public:
    // Each source is a tensor's name, and whether to take what went into the norm of that name instead.
    // `rows` is float32, with room for a step's tokens under each source.
    Tap(std::vector<std::pair<std::string, bool>> sources, const py::buffer &rows)
        : sources_(std::move(sources)), rows_(rows.request(true)) {}

    void begin(int64_t tokens) {
        tokens_ = std::min<int64_t>(tokens, rows_.shape.at(1));
        counts.assign(sources_.size(), 0);
        has_norm_input_ = false;
    }

    static bool on_node(ggml_tensor *node, bool is_question, void *tap) {
        return static_cast<Tap *>(tap)->visit(node, is_question);
    }

    std::vector<int> counts;  // how often each source came in this step, with a row for each token

  private:
    bool visit(const ggml_tensor *node, bool is_question) {
        const bool is_norm = node->op == GGML_OP_NORM || node->op == GGML_OP_RMS_NORM;
        for (size_t i = 0; i < counts.size(); ++i) {
            const auto &[name, is_before_norm] = sources_[i];
            const bool is_named = name == node->name, may_be_its_norm = is_before_norm && is_norm && !counts[i];
            if (!is_named && !may_be_its_norm) continue;
            if (is_question) return true;
            // The name is given only once the norm's weights are applied. A norm in place has lost its input.
            if (may_be_its_norm) has_norm_input_ = node->src[0]->data != node->data && copy(node->src[0], i);
            if (is_named) counts[i] += is_before_norm ? has_norm_input_ : copy(node, i);
        }
        return !is_question;  // false would stop the graph
    }

    bool copy(const ggml_tensor *tensor, size_t source) {
        const int64_t width = rows_.shape[2];
        if (tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous_rows(tensor) || tensor->ne[0] != width ||
            tensor->ne[1] != tokens_ || ggml_nrows(tensor) != tokens_) {
            return false;
        }
        float *target = static_cast<float *>(rows_.ptr) + source * rows_.shape[1] * width;
        const int64_t together = ggml_is_contiguous(tensor) ? tokens_ : 1;
        for (int64_t row = 0; row < tokens_; row += together) {
            ggml_backend_tensor_get(tensor, target + row * width, row * tensor->nb[1], together * width * sizeof(float));
        }
        return true;
    }

    const std::vector<std::pair<std::string, bool>> sources_;
    const py::buffer_info rows_;
    int64_t tokens_ = 0;
    bool has_norm_input_ = false;
};

}  // namespace

void bind_tap(py::module_ &module) {
    py::class_<Tap>(module, "Tap", py::module_local())
        .def(py::init<std::vector<std::pair<std::string, bool>>, const py::buffer &>())
        .def("addresses", [](Tap &self) { return std::pair(Address(Tap::on_node), Address(&self)); })
        .def("begin", &Tap::begin)
        .def_readonly("counts", &Tap::counts);
}
