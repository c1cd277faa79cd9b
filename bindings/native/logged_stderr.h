// Included ahead of a file of upstream's that prints its warnings, so that they join the log.
#pragma once

#include <cstdio>

#include "log.h"

#define fprintf(stream, ...) common_log_add(nullptr, GGML_LOG_LEVEL_DEBUG, __VA_ARGS__)
