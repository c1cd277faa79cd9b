// Our kernels for one instruction set. docs/kernels.md says what they promise.
#pragma once

#include "ggml.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define PYLLAMA_AVX2
#if defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define PYLLAMA_AVX512
#endif
#ifdef __AVXVNNI__
#define PYLLAMA_AVX_VNNI
#endif
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#define PYLLAMA_NEON
#endif

namespace pyllama {

class Workshop;
using Kernel = void (*)(Workshop &workshop, ggml_tensor *op);

struct KernelSet {
    const char *name;
    Kernel (*product_for)(ggml_type weights);  // or null
    Kernel attention, delta_net, convolution, rms_norm, scale_rows;
    bool beats_repacking;  // on dense matrices. On experts, every set does
};

extern const KernelSet avx2, avx_vnni, avx512, neon;

// The widest that this plugin has, unless the environment asks for another. Null if there is none.
const KernelSet *chosen_set();

// Ours for this node, or null.
Kernel kernel_for(const ggml_tensor *op);

// Whether the environment asks for ggml's kernels and threads alone.
bool wants_stock();

}  // namespace pyllama
