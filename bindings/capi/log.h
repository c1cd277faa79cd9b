#pragma once

#include <Python.h>

#include <string>

namespace pyllama {

// Hands queued engine messages to Python. False, with an exception set, if Python raised.
bool deliver_log();

PyObject *import_from(const char *module, const char *name);
PyObject *decode(const std::string &text);

}  // namespace pyllama
