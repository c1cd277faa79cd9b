// ggml offers every operation to its "extra" buffer types before it computes one itself. The build
// renames that pair of functions, and these take their place: so the engine stays unpatched.
//
// Nothing here may run on loading: ggml opens every CPU plugin, to ask which suits the processor.
#include <cstdlib>

#include "kernels.h"
#include "repack.h"
#include "traits.h"

extern "C" bool stock_extra_compute_forward(ggml_compute_params *params, ggml_tensor *op);
extern "C" bool stock_extra_work_size(int threads, const ggml_tensor *op, size_t *size);

namespace {

const pyllama::Kernel *kernel_for([[maybe_unused]] const ggml_tensor *op) {
#ifdef PYLLAMA_KERNELS
    using namespace pyllama;
    static const bool wanted = [] {
        const char *choice = std::getenv("PYLLAMA_STOCK_KERNELS");
        return !choice || choice[0] != '1';
    }();
    if (!wanted) return nullptr;
    if (op->op == GGML_OP_FLASH_ATTN_EXT && attention_f16.handles(op)) return &attention_f16;
    if (op->op != GGML_OP_MUL_MAT) return nullptr;
#ifdef PYLLAMA_VNNI
    if (matmul_vnni.handles(op)) return &matmul_vnni;
#endif
    if (matmul_q8.handles(op)) return &matmul_q8;
    if (matmul_f16.handles(op)) return &matmul_f16;
#endif
    return nullptr;
}

// ggml copies some weights into a layout of its own, and then only its kernels can read them.
struct Repacking : ggml::cpu::extra_buffer_type {
    extra_buffer_type *stock;

    explicit Repacking(ggml_backend_buffer_type_t type) : stock(static_cast<extra_buffer_type *>(std::exchange(type->context, this))) {}
    bool supports_op(ggml_backend_dev_t device, const ggml_tensor *op) override { return !kernel_for(op) && stock->supports_op(device, op); }
    ggml::cpu::tensor_traits *get_tensor_traits(const ggml_tensor *op) override { return stock->get_tensor_traits(op); }
};

}  // namespace

// In place of ggml_backend_cpu_repack_buffer_type, where ggml lists its extra buffer types.
ggml_backend_buffer_type_t repack_unless_ours() {
    [[maybe_unused]] static const auto *installed = new Repacking(ggml_backend_cpu_repack_buffer_type());
    return ggml_backend_cpu_repack_buffer_type();
}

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
