// Included ahead of llama-grammar.cpp, whose parser prints why it failed.
#pragma once

#include <cstdio>

// Under the watchdog, what is meant for stderr goes to the log.
int print_or_log(FILE *file, const char *format, ...);

#define fprintf print_or_log
