// Included by the generated module, after cffi's own header.
//
// cffi wraps every call in Py_BEGIN_ALLOW_THREADS and Py_END_ALLOW_THREADS. Redefining that pair puts
// one guard around them all: a C++ exception is caught before it reaches Python's frames, and what
// the engine logged is handed over once the GIL is back.
#pragma once

#include <exception>
#include <string>
#ifdef __GLIBCXX__
#include <cxxabi.h>
#endif

#include "log.h"

namespace pyllama {

// Describes the exception being handled.
static std::string current_failure() {
    try {
        throw;
#ifdef __GLIBCXX__
    } catch (abi::__forced_unwind &) {
        throw;  // Python is ending this thread from inside a callback
#endif
    } catch (const std::exception &error) {
        return std::string("the engine threw: ") + error.what();
    } catch (...) {
        return "the engine threw an unknown exception";
    }
}

// False, with a Python exception set, if the call failed.
static bool finish_call(const std::string &failure) {
    if (!deliver_log()) return false;
    if (failure.empty()) return true;
    if (PyObject *type = import_from("pyllama.errors", "EngineError")) {
        if (PyObject *text = decode(failure)) {
            PyErr_SetObject(type, text);
            Py_DECREF(text);
        }
        Py_DECREF(type);
    }
    return false;
}

}  // namespace pyllama

// Wrappers that copy a large argument have a local of this name, which hides this one.
static struct _cffi_freeme_s *const large_args_free = nullptr;

#undef Py_BEGIN_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS                           \
    {                                                    \
        std::string failure;                             \
        PyThreadState *thread = PyEval_SaveThread();     \
        try {

#undef Py_END_ALLOW_THREADS
#define Py_END_ALLOW_THREADS                                                 \
        } catch (...) {                                                      \
            failure = pyllama::current_failure();                            \
        }                                                                    \
        PyEval_RestoreThread(thread);                                        \
        if (!pyllama::finish_call(failure)) {                                \
            if (large_args_free) _cffi_free_array_arguments(large_args_free); \
            return nullptr;                                                  \
        }                                                                    \
    }
