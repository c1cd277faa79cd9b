#include "graph/kernel_set.h"

#ifdef PYLLAMA_AVX_VNNI
#include "isa/dot_avx_vnni.h"
#include "ops/all.h"

const pyllama::KernelSet pyllama::avx_vnni = kernels_named("avx_vnni", /*beats_repacking=*/true);
#endif
