// Chooses a kernel for each node, and keeps ggml from copying the weights that we read in place.
//
// Nothing here may run on loading: ggml opens every CPU plugin, to ask which suits the processor.
#include "kernel_set.h"

#include <cstdlib>
#include <string_view>
#include <utility>

#include "amx/amx.h"
#include "ggml-impl.h"
#include "repack.h"
#include "traits.h"

namespace pyllama {
namespace {

constexpr const KernelSet *kSets[] = {
#ifdef PYLLAMA_AVX512
    &avx512,
#endif
#ifdef PYLLAMA_AVX_VNNI
    &avx_vnni,
#endif
#ifdef PYLLAMA_AVX2
    &avx2,
#endif
#ifdef PYLLAMA_NEON
    &neon,
#endif
    nullptr,
};

std::string_view setting(const char *name) {
    const char *value = std::getenv(name);
    return value ? value : "";
}

bool has_float_rows(const ggml_tensor *tensor) { return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float); }

Kernel product(const KernelSet &set, const ggml_tensor *op) {
    const ggml_tensor *weights = op->src[0];
    if (op->op == GGML_OP_MUL_MAT && op->op_params[1] != GGML_HINT_NONE) return nullptr;
    const bool is_plain = weights->ne[0] && has_float_rows(op) && has_float_rows(op->src[1]) && weights->nb[0] == ggml_type_size(weights->type);
    return is_plain ? set.product_for(weights->type) : nullptr;
}

bool is_plain_attention(const ggml_tensor *op) {
    const ggml_tensor *k = op->src[1], *v = op->src[2], *mask = op->src[3];
    const auto is_readable = [](ggml_type type) {
        return type == GGML_TYPE_F32 || (ggml_get_type_traits(type)->to_float && ggml_blck_size(type) <= 32);
    };
    return has_float_rows(op->src[0]) && is_readable(k->type) && is_readable(v->type) && k->ne[2] == v->ne[2] &&
           (!mask || (mask->type == GGML_TYPE_F16 && mask->ne[2] == 1)) && ggml_is_contiguous(op);
}

// A negative epsilon is left for ggml to refuse, which is how the trial of a damaged file finds it.
bool is_plain_norm(const ggml_tensor *op) { return has_float_rows(op->src[0]) && ggml_get_op_params_f32(op, 0) >= 0; }

bool has_factor_for_each_row(const ggml_tensor *op) {
    return has_float_rows(op) && has_float_rows(op->src[0]) && op->src[1]->type == GGML_TYPE_F32 && op->src[1]->ne[0] == 1;
}

// Its channels fill the widest set's strips.
bool is_plain_convolution(const ggml_tensor *op) {
    return has_float_rows(op->src[0]) && has_float_rows(op->src[1]) && op->src[1]->ne[0] <= 16 && op->ne[0] % 64 == 0;
}

bool is_repacked(const ggml_tensor *weights) {
    for (const auto type : ggml_backend_cpu_get_extra_buffer_types()) {
        if (weights->buffer && weights->buffer->buft == type) return true;
    }
    return false;
}

// ggml offers each weight to its "extra" buffer types, which copy it into layouts of their own.
class Declining : public ggml::cpu::extra_buffer_type {
  public:
    static ggml_backend_buffer_type_t wrap(ggml_backend_buffer_type_t type) {
        if (type && !dynamic_cast<Declining *>(static_cast<extra_buffer_type *>(type->context))) new Declining(type);
        return type;
    }

  private:
    explicit Declining(ggml_backend_buffer_type_t type)
        : stock(static_cast<extra_buffer_type *>(std::exchange(type->context, static_cast<extra_buffer_type *>(this)))) {}

    bool supports_op(ggml_backend_dev_t device, const ggml_tensor *op) override {
        const KernelSet *set = chosen_set();
        const bool is_ours = set && (op->op == GGML_OP_MUL_MAT_ID || (op->op == GGML_OP_MUL_MAT && set->beats_repacking)) && product(*set, op);
        return !is_ours && stock->supports_op(device, op);
    }

    ggml::cpu::tensor_traits *get_tensor_traits(const ggml_tensor *op) override { return stock->get_tensor_traits(op); }

    extra_buffer_type *const stock;
};

}  // namespace

bool wants_stock() {
    static const bool wanted = setting("PYLLAMA_STOCK_KERNELS") == "1";
    return wanted;
}

const KernelSet *chosen_set() {
    static const KernelSet *const chosen = []() -> const KernelSet * {
        if (wants_stock()) return nullptr;
        for (const KernelSet *set : kSets) {
            if (set && setting("PYLLAMA_KERNELS") == set->name) return set;
        }
        return kSets[0];
    }();
    return chosen;
}

Kernel kernel_for(const ggml_tensor *op) {
    const KernelSet *set = chosen_set();
    if (!set) return nullptr;
    switch (op->op) {
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID: return is_repacked(op->src[0]) ? nullptr : product(*set, op);
        case GGML_OP_FLASH_ATTN_EXT: return is_plain_attention(op) ? set->attention : nullptr;
        case GGML_OP_GATED_DELTA_NET: return op->src[2]->ne[0] % 16 == 0 ? set->delta_net : nullptr;
        case GGML_OP_SSM_CONV: return is_plain_convolution(op) ? set->convolution : nullptr;
        case GGML_OP_RMS_NORM: return is_plain_norm(op) ? set->rms_norm : nullptr;
        case GGML_OP_MUL: return has_factor_for_each_row(op) ? set->scale_rows : nullptr;
        default: return nullptr;
    }
}

}  // namespace pyllama

// cmake/kernels.cmake has ggml-cpu.cpp call these, in place of the two that they wrap.
ggml_backend_buffer_type_t declining_repack_type() { return pyllama::Declining::wrap(ggml_backend_cpu_repack_buffer_type()); }
#if defined(__AMX_INT8__) && defined(__AVX512VNNI__)
ggml_backend_buffer_type_t declining_amx_type() { return pyllama::Declining::wrap(ggml_backend_amx_buffer_type()); }
#endif

// For pyllama/core/native/kernels.py.
extern "C" {
GGML_BACKEND_API const char *pyllama_kernels_available(int index) { return pyllama::kSets[index] ? pyllama::kSets[index]->name : nullptr; }
GGML_BACKEND_API const char *pyllama_kernels_chosen() { return pyllama::chosen_set() ? pyllama::chosen_set()->name : nullptr; }
GGML_BACKEND_API bool pyllama_kernels_beat_repacking() { return pyllama::chosen_set()->beats_repacking; }
GGML_BACKEND_API bool pyllama_kernels_multiply(ggml_type type) { return pyllama::chosen_set()->product_for(type); }
}
