/* What one thread can do: limits.py runs several at once. */
#include <stddef.h>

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

/* Products of bytes, by the fastest instructions that there are. Without any, the peak is that of floats. */
double dot_products(size_t rounds) {
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
    const Integers factor = (Integers){0} + kept;
    Integers sums[kChains] = {0};
    for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
        for (int i = 0; i < kChains; ++i) {
#if defined(__AVX512VNNI__)
            __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(factor));
#elif defined(__AVXVNNI__)
            __asm__ volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sums[i]) : "x"(factor));
#elif defined(__AVX2__)
            Integers pairs;
            __asm__ volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sums[i]), "=&v"(pairs) : "v"(factor));
#else
            __asm__ volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sums[i]) : "w"(factor));
#endif
        }
    }
    return 2.0 * rounds * kChains * kBytes;
#else
    return multiply_and_add(rounds);
#endif
}
