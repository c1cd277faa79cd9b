// pyllama.capi._native: what has no C API, and the loops that Python should not run.
// It checks nothing that core/ has checked, and only borrows llama.h's handles.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>

#include "llama.h"
#include "logits.h"

namespace py = pybind11;

using Address = std::uintptr_t;
using WithoutGil = py::call_guard<py::gil_scoped_release>;
// Each is a sequence, its next tokens, how many of the last give output, and the position of the first.
using Runs = std::vector<std::tuple<int, std::vector<llama_token>, size_t, int>>;

template <class T>
T *borrow(Address address) {
    return reinterpret_cast<T *>(address);
}

inline Logits view(const py::buffer &row) {
    const py::buffer_info info = row.request();
    return {static_cast<float *>(info.ptr), static_cast<size_t>(info.size)};
}

void bind_chat(py::module_ &module);
void bind_context(py::module_ &module);
void bind_grammar(py::module_ &module);
void bind_heads(py::module_ &module);
void bind_media(py::module_ &module);
void bind_memory(py::module_ &module);
void bind_progress(py::module_ &module);
void bind_sampling(py::module_ &module);
void bind_tap(py::module_ &module);
void bind_speech(py::module_ &module);
void bind_cpu_lease(py::module_ &module);
void bind_vocab(py::module_ &module);
