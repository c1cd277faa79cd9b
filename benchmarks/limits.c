/* What one thread can do: limits.py runs several at once. */
#include <stddef.h>
#ifdef __AVX512VNNI__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
enum { kBytes = 64 };
#elif defined(__AVX__)
enum { kBytes = 32 };
#else
enum { kBytes = 16 };
#endif
enum { kChains = 12, kAhead = 2048 / kBytes };
typedef float Floats __attribute__((vector_size(kBytes), aligned(4)));
typedef int Integers __attribute__((vector_size(kBytes), aligned(4)));

volatile float unknown = 1e-9f;
volatile int kept;

/* Each returns how much it did: bytes here, and operations below. */
double read_memory(const Integers *memory, size_t bytes) {
    Integers total = {0};
    for (size_t i = 0; i < bytes / kBytes; ++i) {
        __builtin_prefetch(memory + i + kAhead);
        total += memory[i];
    }
    for (int lane = 0; lane < kBytes / 4; ++lane) kept = total[lane];
    return bytes;
}

double multiply_and_add(size_t rounds) {
    const Floats factor = (Floats){0} + unknown;
    Floats sums[kChains];
    for (int i = 0; i < kChains; ++i) sums[i] = factor + unknown;
    for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
        for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < kChains * kBytes / 4; ++i) kept = sums[i % kChains][i / kChains];
    return 2.0 * rounds * kChains * kBytes / 4;
}

/* The 16-bit products of matmul_vnni.cpp. Without them, the peak is that of floats. */
double dot_products(size_t rounds) {
#ifdef __AVX512VNNI__
    const __m512i factor = _mm512_set1_epi32(kept);
    __m512i sums[kChains] = {0};
    for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
        for (int i = 0; i < kChains; ++i) __asm__ volatile("vpdpwssd %1, %1, %0" : "+v"(sums[i]) : "v"(factor));
    }
    return 2.0 * rounds * kChains * 32;
#else
    return multiply_and_add(rounds);
#endif
}
