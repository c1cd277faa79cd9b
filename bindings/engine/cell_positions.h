// Included ahead of llama-kv-cache.cpp. Where that lists the cells that a step attends to, this leaves
// a pointer to the cells on the list's tensor, so that kernels/graph/strands.cpp can ask their positions.
#pragma once

#include "llama-kv-cells.h"

#define get_seq_cells(...) get_seq_cells(__VA_ARGS__), attn_mask.rows->extra = const_cast<llama_kv_cells *>(&cells)
