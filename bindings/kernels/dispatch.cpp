// ggml offers every operation to its "extra" buffer types before it computes one itself. The build
// renames that pair of functions, and these take their place: so the engine stays unpatched.
#include <cstdlib>

#include "kernels.h"
#include "traits.h"

extern "C" bool stock_extra_compute_forward(ggml_compute_params *params, ggml_tensor *op);
extern "C" bool stock_extra_work_size(int threads, const ggml_tensor *op, size_t *size);

namespace {

const pyllama::Kernel *kernel_for([[maybe_unused]] const ggml_tensor *op) {
#ifdef PYLLAMA_KERNELS
    static const bool wanted = [] {
        const char *choice = std::getenv("PYLLAMA_STOCK_KERNELS");
        return !choice || choice[0] != '1';
    }();
    const pyllama::Kernel *kernel = op->op == GGML_OP_FLASH_ATTN_EXT ? &pyllama::attention_f16 : nullptr;
    if (op->op == GGML_OP_MUL_MAT) {
        kernel = op->src[0]->type == GGML_TYPE_F16 ? &pyllama::matmul_f16 : &pyllama::matmul_q8;
    }
    if (kernel && wanted && kernel->handles(op)) return kernel;
#endif
    return nullptr;
}

}  // namespace

bool ggml_cpu_extra_compute_forward(ggml_compute_params *params, ggml_tensor *op) {
    if (stock_extra_compute_forward(params, op)) return true;
    const auto *kernel = kernel_for(op);
    if (kernel) kernel->run(params, op);
    return kernel;
}

bool ggml_cpu_extra_work_size(int threads, const ggml_tensor *op, size_t *size) {
    if (stock_extra_work_size(threads, op, size)) return true;
    const auto *kernel = kernel_for(op);
    if (kernel) *size = kernel->work_size(op, threads) + pyllama::kCacheLine;
    return kernel;
}
