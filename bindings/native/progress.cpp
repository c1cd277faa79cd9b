// A llama_progress_callback that calls Python. cffi's callbacks need memory that is both writable and
// executable, which hardened systems refuse.
#include <exception>
#include <utility>

#include "module.h"

namespace {

struct Progress {
    py::object report;
    std::exception_ptr raised;  // it cannot cross C, so it is parked and the load is stopped
};

bool on_progress(float fraction, void *data) {
    auto &progress = *static_cast<Progress *>(data);
    py::gil_scoped_acquire gil;
    try {
        if (!progress.raised) progress.report(fraction);
    } catch (const py::error_already_set &) {
        progress.raised = std::current_exception();
    }
    return !progress.raised;
}

}  // namespace

void bind_progress(py::module_ &module) {
    py::class_<Progress>(module, "Progress", py::module_local())
        .def(py::init<py::object>())
        .def("addresses", [](Progress &self) { return std::pair(Address(on_progress), Address(&self)); })
        .def("raise_parked", [](Progress &self) {
            if (self.raised) std::rethrow_exception(std::exchange(self.raised, nullptr));
        });
}
