#include "module.h"

PYBIND11_MODULE(_native, module) {
    py::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            std::rethrow_exception(thrown);
        } catch (const py::builtin_exception &) {
            throw;
        } catch (const py::error_already_set &) {
            throw;
        } catch (const std::exception &error) {
            // A message may quote a model's output, which need not be UTF-8.
            py::object text = py::bytes(error.what()).attr("decode")("utf-8", "replace");
            py::set_error(py::module_::import("pyllama.errors").attr("EngineError"), text);
        }
    });
    bind_chat(module);
    bind_context(module);
    bind_grammar(module);
    bind_heads(module);
    bind_media(module);
    bind_memory(module);
    bind_progress(module);
    bind_sampling(module);
    bind_tap(module);
    bind_speech(module);
    bind_cpu_lease(module);
    bind_vocab(module);
}
