// What running a graph needs of ggml-cpu.c, which keeps it private.
#pragma once

#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"

#ifdef __cplusplus
extern "C" {
#endif

// Readies a pool's barrier and task counter for an operation in `parts` parts.
void stock_prepare(struct ggml_threadpool *pool, int parts);

// Computes one part of a node, and returns how many of the next nodes were fused with it.
int stock_compute(struct ggml_compute_params *params, const struct ggml_cgraph *graph, int node, const struct ggml_cplan *plan);

// Gives the calling thread the priority and the CPUs that ggml gives to that one of a pool's threads.
void stock_place_thread(const struct ggml_threadpool_params *params, int thread);
void stock_enter_numa_node(int thread);
void stock_leave_numa_node(void);

void stock_relax(void);

#ifdef __cplusplus
}
#endif
