// Compiled in place of ggml-cpu.c, to reach its static functions.
#include "ggml-cpu.c"

#include "stock.h"

void stock_prepare(struct ggml_threadpool *pool, int parts) {
    atomic_store_explicit(&pool->n_graph, parts, memory_order_relaxed);
    ggml_threadpool_chunk_set(pool, 0);
}

int stock_compute(struct ggml_compute_params *params, const struct ggml_cgraph *graph, int node, const struct ggml_cplan *plan) {
    const int fused = ggml_cpu_try_fuse_ops(graph, node, params, plan);
    if (!fused) ggml_compute_forward(params, graph->nodes[node]);
    return fused;
}

void stock_place_thread(const struct ggml_threadpool_params *params, int thread) {
    bool cpus[GGML_MAX_N_THREADS];
    int32_t cursor = 0;
    const int turn = thread ? thread : params->n_threads;  // the first thread chooses last
    for (int i = 0; i < turn; ++i) ggml_thread_cpumask_next(params->cpumask, cpus, params->strict_cpu, &cursor);
    ggml_thread_apply_priority(params->prio);
    if (ggml_thread_cpumask_is_valid(cpus)) ggml_thread_apply_affinity(cpus);
}

void stock_enter_numa_node(int thread) { set_numa_thread_affinity(thread); }
void stock_leave_numa_node(void) { clear_numa_thread_affinity(); }
void stock_relax(void) { ggml_thread_cpu_relax(); }
