// How much memory a model and a context take, and how much of a model the GPUs have room for.
#include "fit.h"
#include "llama-ext.h"
#include "module.h"

// Stands in for llama_log_set in fit.cpp, which would swap the logger under every other thread.
extern "C" void keep_the_logger(ggml_log_callback, void *) {}

namespace {

// For each kind of buffer: its device, whether weights in it can stay mapped, and its bytes of
// weights, of cache and for computing.
std::vector<std::tuple<std::string, bool, size_t, size_t, size_t>> breakdown(Address context) {
    std::vector<std::tuple<std::string, bool, size_t, size_t, size_t>> rows;
    for (const auto &[type, bytes] : llama_get_memory_breakdown(borrow<llama_context>(context))) {
        const bool is_host = ggml_backend_buft_is_host(type);
        ggml_backend_dev_t device = is_host ? nullptr : ggml_backend_buft_get_device(type);
        rows.emplace_back(device ? ggml_backend_dev_name(device) : "CPU", is_host, bytes.model, bytes.context, bytes.compute);
    }
    return rows;
}

// Edits the model's parameters, which then point into `split` and `overrides`.
void fit(const std::string &path, Address model, Address context, Address split, Address overrides, size_t margin) {
    std::vector<size_t> margins(llama_max_devices(), margin);
    auto *context_params = borrow<llama_context_params>(context);
    common_fit_params({path}, borrow<llama_model_params>(model), context_params, borrow<float>(split),
                      borrow<llama_model_tensor_buft_override>(overrides), margins.data(), context_params->n_ctx,
                      nullptr, GGML_LOG_LEVEL_ERROR);
}

std::vector<Address> model_devices(Address address) {
    const auto *model = borrow<llama_model>(address);
    std::vector<Address> devices;
    for (int i = 0; i < llama_model_n_devices(model); ++i) {
        devices.push_back(reinterpret_cast<Address>(llama_model_get_device(model, i)));
    }
    return devices;
}

}  // namespace

void bind_memory(py::module_ &module) {
    module.def("breakdown", breakdown);
    module.def("fit", fit, WithoutGil());
    module.def("model_devices", model_devices);
}
