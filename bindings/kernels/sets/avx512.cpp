#include "graph/kernel_set.h"

#ifdef PYLLAMA_AVX512
#include "isa/avx512.h"
#include "ops/all.h"

const pyllama::KernelSet pyllama::avx512 = kernels_named("avx512", /*beats_repacking=*/true);
#endif
