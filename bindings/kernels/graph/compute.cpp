// Runs a graph: our kernels where there are any, and ggml's elsewhere, all on a Crew.
//
// cmake/kernels.cmake has ggml-cpu.cpp call these functions in place of those of its own thread pool.
#include <algorithm>
#include <new>
#include <optional>

#include "ggml-impl.h"
#include "kernel_set.h"
#include "stock.h"
#include "workshop.h"

namespace pyllama {
namespace {

constexpr int64_t kFewElements = 1 << 14;  // one thread is through these before another could help

int64_t elements_of(const ggml_tensor *op) {
    const int64_t read = op->src[0] ? ggml_nelements(op->src[0]) : 0, written = ggml_nelements(op);
    if (op->op == GGML_OP_GET_ROWS) return written;
    return op->op == GGML_OP_SET_ROWS ? read : std::max(read, written);
}

class Pool {
  public:
    explicit Pool(ggml_threadpool_params params) : workshop(params), barrier(without_threads(), ggml_threadpool_free) {}

    static Pool *of(ggml_threadpool_t handle) { return reinterpret_cast<Pool *>(handle); }

    ggml_status compute(ggml_cgraph *graph, const ggml_cplan &plan) {
        workshop.crew.begin(plan.n_threads);
        workshop.strands.clear();
        for (int node = 0, product = -1; node < graph->n_nodes; ++node) {
            if (product < node) product = foresee_product(graph, node);
            ggml_tensor *op = graph->nodes[node];
            if (ggml_op_is_empty(op->op) || ggml_is_empty(op) || !(op->flags & GGML_TENSOR_FLAG_COMPUTE)) continue;
            if (const Kernel kernel = plan.use_ref ? nullptr : kernel_for(op)) {
                kernel(workshop, op);
            } else {
                node += compute_with_stock(graph, node, plan);
            }
            if (plan.abort_callback && plan.abort_callback(plan.abort_callback_data)) return GGML_STATUS_ABORTED;
        }
        return GGML_STATUS_SUCCESS;
    }

    Workshop workshop;

  private:
    static ggml_threadpool_t without_threads() {
        ggml_threadpool_params params = ggml_threadpool_params_default(1);
        params.paused = true;  // or it would set the caller's priority
        return ggml_threadpool_new(&params);
    }

    // The next dense product from `node` on, or the graph's end.
    int foresee_product(const ggml_cgraph *graph, int node) {
        while (node < graph->n_nodes && graph->nodes[node]->op != GGML_OP_MUL_MAT) ++node;
        if (node < graph->n_nodes) workshop.crew.foresee(graph->nodes[node]->src[0]->data, ggml_nbytes(graph->nodes[node]->src[0]));
        return node;
    }

    // Some of ggml's kernels have a barrier inside. There is a thread for each part, so all reach it.
    int compute_with_stock(const ggml_cgraph *graph, int node, const ggml_cplan &plan) {
        const int parts = elements_of(graph->nodes[node]) < kFewElements ? 1 : workshop.crew.threads();
        int fused = 0;
        stock_prepare(barrier.get(), parts);
        workshop.crew.run(parts, [&](int64_t part, int) {
            ggml_compute_params params{int(part), parts, plan.work_size, plan.work_data, barrier.get(), plan.use_ref};
            const int count = stock_compute(&params, graph, node, &plan);
            if (!part) fused = count;
        });
        return fused;
    }

    const std::unique_ptr<ggml_threadpool, void (*)(ggml_threadpool_t)> barrier;
};

}  // namespace
}  // namespace pyllama

using pyllama::Pool;
using pyllama::wants_stock;

extern "C" {

ggml_threadpool_t crew_threadpool_new(ggml_threadpool_params *params) {
    return wants_stock() ? ggml_threadpool_new(params) : reinterpret_cast<ggml_threadpool_t>(new Pool(*params));
}

void crew_threadpool_free(ggml_threadpool_t pool) { wants_stock() ? ggml_threadpool_free(pool) : delete Pool::of(pool); }

void crew_threadpool_pause(ggml_threadpool_t pool) { wants_stock() ? ggml_threadpool_pause(pool) : Pool::of(pool)->workshop.crew.rest(); }

ggml_cplan crew_graph_plan(const ggml_cgraph *graph, int threads, ggml_threadpool_t pool) {
    if (wants_stock()) return ggml_graph_plan(graph, threads, pool);
    ggml_cplan plan = ggml_graph_plan(graph, threads <= 0 && pool ? Pool::of(pool)->workshop.crew.size() : threads, nullptr);
    plan.threadpool = pool;
    return plan;
}

ggml_status crew_graph_compute(ggml_cgraph *graph, ggml_cplan *plan) {
    if (wants_stock()) return ggml_graph_compute(graph, plan);
    ggml_status status = GGML_STATUS_ALLOC_FAILED;
    stock_enter_numa_node(0);
    try {
        std::optional<Pool> passing;
        Pool &pool = plan->threadpool ? *Pool::of(plan->threadpool) : passing.emplace(ggml_threadpool_params_default(plan->n_threads));
        status = pool.compute(graph, *plan);
    } catch (const std::bad_alloc &) {  // only the leader allocates, and between jobs
    }
    stock_leave_numa_node();
    return status;
}

}  // extern "C"
