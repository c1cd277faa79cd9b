// Included ahead of llama-kv-cache.cpp, which checks the buffer of each input before it fills it. That
// check here also leaves a pointer to the cache's cells on the input, so that kernels/graph/strands.cpp
// can ask for the position of each key in a mask.
#pragma once

#include <cstddef>

#include "ggml-backend.h"
#include "llama-context.h"
#include "llama-kv-cache.h"

inline bool is_host_input(ggml_backend_buffer_t &member, const std::vector<llama_kv_cells> &streams) {
    auto *input = reinterpret_cast<ggml_tensor *>(reinterpret_cast<char *>(&member) - offsetof(ggml_tensor, buffer));
    if (streams.size() == 1) input->extra = const_cast<llama_kv_cells *>(streams.data());
    return ggml_backend_buffer_is_host(member);
}

#undef ggml_backend_buffer_is_host
#define ggml_backend_buffer_is_host(member) is_host_input(member, v_cells)
