// Our own kernels for x86, compiled into each of ggml's CPU plugins. docs/performance.md says why.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "ggml-cpu-impl.h"
#include "ggml.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define PYLLAMA_KERNELS
#include "vectors.h"
#if defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__GNUC__)
#define PYLLAMA_VNNI
#endif
#endif

namespace pyllama {

// Every thread of a step calls `run`, with the same work buffer of `work_size` bytes.
struct Kernel {
    bool (*handles)(const ggml_tensor *op);
    size_t (*work_size)(const ggml_tensor *op, int threads);
    void (*run)(const ggml_compute_params *params, ggml_tensor *op);
};

extern const Kernel matmul_vnni;
extern const Kernel matmul_q8;
extern const Kernel matmul_f16;
extern const Kernel attention_f16;

constexpr size_t kCacheLine = 64;

inline char *aligned(void *pointer) {
    return reinterpret_cast<char *>(GGML_PAD(reinterpret_cast<uintptr_t>(pointer), kCacheLine));
}

// One matrix of weights times F32 activations, with nothing strided.
inline bool is_plain_product(const ggml_tensor *op) {
    if (op->op != GGML_OP_MUL_MAT || op->op_params[1] != GGML_HINT_NONE) return false;
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    return input->type == GGML_TYPE_F32 && op->type == GGML_TYPE_F32 && ggml_is_matrix(weights) &&
           ggml_is_contiguous(weights) && ggml_is_contiguous(input) && ggml_is_contiguous(op);
}

// Calls `function` with `size`, from 1 to Most, as a constant: so that a tile's sums are registers.
template <int Most, class Function>
void with_size(int64_t size, Function function) {
    if (size == Most) return function(std::integral_constant<int, Most>());
    if constexpr (Most > 1) with_size<Most - 1>(size, function);
}

// Makes a barrier. After it each thread starts at the task of its own number, and then asks for the
// next: cores differ in speed.
inline void begin_tasks(const ggml_compute_params *params) {
    if (params->ith == 0) ggml_threadpool_chunk_set(params->threadpool, params->nth);
    ggml_barrier(params->threadpool);
}

inline int64_t next_task(const ggml_compute_params *params) { return ggml_threadpool_chunk_add(params->threadpool, 1); }

}  // namespace pyllama
