// Queues the engine's log, so that no engine thread ever waits for the GIL or runs Python.
#include "log.h"

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "llama.h"
#include "mtmd-helper.h"

namespace pyllama {
namespace {

struct Message {
    int level;
    std::string text;
    Message *earlier;
};

// A Python thread gets its own messages, since they explain its own failures. Those of the engine's
// threads go to whoever calls next. Neither list has a lock that a fork could leave held.
thread_local Message *own_messages = nullptr;
std::atomic<Message *> unowned_messages{nullptr};

void enqueue(ggml_log_level level, const char *text, void *) {
    auto *message = new Message{level, text, nullptr};
    if (PyGILState_GetThisThreadState()) {
        message->earlier = std::exchange(own_messages, message);
    } else {
        while (!unowned_messages.compare_exchange_weak(message->earlier, message)) {}
    }
}

const bool installed = [] {
    llama_log_set(enqueue, nullptr);
    mtmd_helper_log_set(enqueue, nullptr);
    return true;
}();

}  // namespace

bool deliver_log() {
    if (!own_messages && !unowned_messages.load(std::memory_order_relaxed)) return true;

    std::vector<std::unique_ptr<Message>> newest_first;
    for (Message *message : {std::exchange(own_messages, nullptr), unowned_messages.exchange(nullptr)}) {
        for (; message; message = message->earlier) newest_first.emplace_back(message);
    }

    PyObject *receive = import_from("pyllama.capi._log", "receive");
    if (!receive) {
        // Late in the interpreter's exit nothing can be imported, and the call itself is fine.
        if (!PyErr_ExceptionMatches(PyExc_ImportError)) return false;
        PyErr_Clear();
        return true;
    }
    for (; !newest_first.empty(); newest_first.pop_back()) {
        const Message &message = *newest_first.back();
        PyObject *result = PyObject_CallFunction(receive, "iN", message.level, decode(message.text));
        if (!result) break;
        Py_DECREF(result);
    }
    Py_DECREF(receive);
    return newest_first.empty();
}

PyObject *import_from(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    if (!module) return nullptr;
    PyObject *value = PyObject_GetAttrString(module, name);
    Py_DECREF(module);
    return value;
}

PyObject *decode(const std::string &text) {
    return PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace");
}

}  // namespace pyllama
