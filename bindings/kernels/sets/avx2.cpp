#include "graph/kernel_set.h"

#ifdef PYLLAMA_AVX2
#include "isa/dot_avx2.h"
#include "ops/all.h"

const pyllama::KernelSet pyllama::avx2 = kernels_named("avx2", /*beats_repacking=*/true);
#endif
