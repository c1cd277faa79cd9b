#pragma once

#include "module.h"
#include "peg-parser.h"

// The root's index, and each parser as a tuple: its kind, its text, its children and its bounds.
py::tuple peg_nodes(const common_peg_arena &arena);
