// Our own AVX2 kernels, compiled into each of ggml's CPU plugins. docs/performance.md says why.
#pragma once

#include "ggml-cpu-impl.h"
#include "ggml.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define PYLLAMA_KERNELS
#include <immintrin.h>
#endif

namespace pyllama {

// Every thread of a step calls `run`, with the same work buffer of `work_size` bytes.
struct Kernel {
    bool (*handles)(const ggml_tensor *op);
    size_t (*work_size)(const ggml_tensor *op, int threads);
    void (*run)(const ggml_compute_params *params, ggml_tensor *op);
};

extern const Kernel matmul_q8;
extern const Kernel matmul_f16;
extern const Kernel attention_f16;

constexpr size_t kCacheLine = 64;

inline char *aligned(void *pointer) {
    return reinterpret_cast<char *>(GGML_PAD(reinterpret_cast<uintptr_t>(pointer), kCacheLine));
}

#ifdef PYLLAMA_KERNELS
inline float sum_of(__m256 lanes) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

inline float max_of(__m256 lanes) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}
#endif

}  // namespace pyllama
