#include "graph/kernel_set.h"

#ifdef PYLLAMA_NEON
#include "isa/neon.h"
#include "ops/all.h"

const pyllama::KernelSet pyllama::neon = kernels_named("neon", /*beats_repacking=*/false);
#endif
