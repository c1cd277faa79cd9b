// Many of ggml's asserts, on types and on an operation's parameters, fire only while it computes.
// A rehearsal runs each distinct operation of a graph once, on zeros, and so needs no weights.
#include "rehearsal.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "ggml-backend-impl.h"

namespace {

constexpr int64_t kMostElements = 1 << 19;  // a larger operation would take too long

using Tensors = std::vector<ggml_tensor>;  // a result, and then its sources

void keep_one_row(Tensors &tensors) {
    for (ggml_tensor &tensor : tensors) std::fill(tensor.ne + 1, tensor.ne + GGML_MAX_DIMS, 1);
}

// Cuts down the operations that take weights. False for one that cannot be rehearsed.
bool shrink(Tensors &tensors) {
    ggml_tensor &result = tensors[0];
    switch (result.op) {
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID:
            result.op = GGML_OP_MUL_MAT;
            result.ne[0] = 1;
            std::memset(result.op_params, 0, sizeof result.op_params);
            tensors.resize(3);
            keep_one_row(tensors);
            break;
        case GGML_OP_GET_ROWS:
            tensors[2].ne[0] = 1;
            [[fallthrough]];
        case GGML_OP_ADD:
        case GGML_OP_SUB:
        case GGML_OP_MUL:
        case GGML_OP_DIV:
        case GGML_OP_NORM:
        case GGML_OP_RMS_NORM:
            keep_one_row(tensors);
            break;
        case GGML_OP_NONE:
        case GGML_OP_VIEW:
        case GGML_OP_RESHAPE:
        case GGML_OP_PERMUTE:
        case GGML_OP_TRANSPOSE:
        case GGML_OP_MAP_CUSTOM1:
        case GGML_OP_MAP_CUSTOM2:
        case GGML_OP_MAP_CUSTOM3:
        case GGML_OP_CUSTOM:
            return false;
        default:
            break;
    }
    return std::all_of(tensors.begin(), tensors.end(),
                       [](const ggml_tensor &tensor) { return ggml_nelements(&tensor) <= kMostElements; });
}

bool is_new(const Tensors &tensors) {
    static std::set<std::string> seen;
    std::string key;
    const auto add = [&](const auto &field) { key.append(reinterpret_cast<const char *>(&field), sizeof field); };
    add(tensors[0].op);
    add(tensors[0].op_params);
    for (const ggml_tensor &tensor : tensors) {
        add(tensor.type);
        add(tensor.ne);
        add(tensor.nb);
    }
    return seen.insert(key).second;
}

decltype(ggml_backend_i::graph_compute) stock_compute;

void run_on_zeros(ggml_backend_t cpu, Tensors &tensors) {
    for (ggml_tensor &tensor : tensors) {
        tensor.buffer = nullptr;
        tensor.extra = tensor.view_src = nullptr;
        tensor.data = std::calloc(ggml_nbytes(&tensor), 1);
    }
    ggml_tensor *source = tensors.data() + 1;
    for (ggml_tensor *&slot : tensors[0].src) {
        if (slot) slot = source == tensors.data() + tensors.size() ? nullptr : source++;
    }
    ggml_context *memory = ggml_init({ggml_graph_overhead_custom(1, false), nullptr, true});
    ggml_cgraph *graph = ggml_new_graph_custom(memory, 1, false);
    ggml_graph_add_node(graph, &tensors[0]);
    stock_compute(cpu, graph);
    ggml_free(memory);
    for (ggml_tensor &tensor : tensors) std::free(tensor.data);
}

void (*after_each_graph)();

void rehearse(ggml_backend_t cpu, ggml_cgraph *graph, ggml_backend_graph_optimize_params *) {
    ggml_backend_reg_t plugin = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
    void *set_threads = ggml_backend_reg_get_proc_address(plugin, "ggml_backend_set_n_threads");
    reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(cpu, 1);
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        const ggml_tensor *node = ggml_graph_node(graph, i);
        Tensors tensors = {*node};
        for (const ggml_tensor *source : node->src) {
            if (source) tensors.push_back(*source);
        }
        if (!ggml_is_empty(node) && shrink(tensors) && is_new(tensors)) run_on_zeros(cpu, tensors);
    }
    if (after_each_graph) after_each_graph();
}

}  // namespace

// The scheduler shows every graph to a backend's optimizer, even a graph that it will never run.
void rehearse_graphs(void (*after)()) {
    after_each_graph = after;
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    static const auto stock_init = cpu->iface.init_backend;
    cpu->iface.init_backend = [](ggml_backend_dev_t device, const char *params) {
        ggml_backend_t backend = stock_init(device, params);
        backend->iface.graph_optimize = rehearse;
        stock_compute = backend->iface.graph_compute;
        backend->iface.graph_compute = [](ggml_backend_t, ggml_cgraph *) { return GGML_STATUS_SUCCESS; };
        return backend;
    };
}
