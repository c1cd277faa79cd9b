// Scans of one row of logits, written so that the compiler vectorises them.
#pragma once

#include <vector>

#include "llama.h"

struct Logits {
    float *values;
    size_t size;
};

// The `count` largest, largest first and the lower id first among equals. -inf is never among them.
// Throws on a NaN.
std::vector<llama_token_data> largest(Logits logits, size_t count);

// `maximum` is the row's largest value.
float log_sum_exp(Logits logits, float maximum);
