// Every kernel, in the vectors of the header from isa/ that was included before this.
#pragma once

#include "attention.h"
#include "convolution.h"
#include "delta_net.h"
#include "float_product.h"
#include "formats/floats.h"
#include "formats/k_quants.h"
#include "formats/small_blocks.h"
#include "formats/tables.h"
#include "integer_product.h"
#include "rows.h"

namespace pyllama {
namespace {

Kernel product_for(ggml_type weights) {
    switch (weights) {
        case GGML_TYPE_F32: return FloatProduct<F32>::compute;
        case GGML_TYPE_F16: return FloatProduct<F16>::compute;
        case GGML_TYPE_BF16: return FloatProduct<BF16>::compute;
        case GGML_TYPE_Q4_0: return IntegerProduct<Q4_0>::compute;
        case GGML_TYPE_Q4_1: return IntegerProduct<Q4_1>::compute;
        case GGML_TYPE_Q5_0: return IntegerProduct<Q5_0>::compute;
        case GGML_TYPE_Q5_1: return IntegerProduct<Q5_1>::compute;
        case GGML_TYPE_Q8_0: return IntegerProduct<Q8_0>::compute;
        case GGML_TYPE_Q2_K: return IntegerProduct<Q2_K>::compute;
        case GGML_TYPE_Q3_K: return IntegerProduct<Q3_K>::compute;
        case GGML_TYPE_Q4_K: return IntegerProduct<Q4_K>::compute;
        case GGML_TYPE_Q5_K: return IntegerProduct<Q5_K>::compute;
        case GGML_TYPE_Q6_K: return IntegerProduct<Q6_K>::compute;
        case GGML_TYPE_IQ4_NL: return IntegerProduct<IQ4_NL>::compute;
        case GGML_TYPE_IQ4_XS: return IntegerProduct<IQ4_XS>::compute;
        case GGML_TYPE_MXFP4: return IntegerProduct<MXFP4>::compute;
        default: return nullptr;
    }
}

constexpr KernelSet kernels_named(const char *name, bool beats_repacking) {
    return {name, product_for, Attention::compute, DeltaNet::compute, convolution, rms_norm, scale_rows, beats_repacking};
}

}  // namespace
}  // namespace pyllama
