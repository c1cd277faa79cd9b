// Opens a file that the engine has not seen before, and goes through the motions of using it.
#include "trials.h"

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <thread>

#include "gguf.h"
#include "llama-ext.h"
#include "llama.h"
#include "mtmd.h"
#include "rehearsal.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/resource.h>
#endif

namespace {

bool is_file_trial = false;

// A file's trial says only why it failed.
void begin_file_trial() {
    is_file_trial = true;
    const ggml_log_callback log_errors = [](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
    };
    llama_log_set(log_errors, nullptr);
    mtmd_log_set(log_errors, nullptr);
    rehearse_graphs();
}

// So that a damaged count cannot take much memory or time.
void cap_resources([[maybe_unused]] std::uintmax_t weight_bytes = 0) {
#if defined(_WIN32)
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_PROCESS_MEMORY | JOB_OBJECT_LIMIT_PROCESS_TIME;
    limits.BasicLimitInformation.PerProcessUserTimeLimit.QuadPart = 10 * 10'000'000;
    limits.ProcessMemoryLimit = (SIZE_T(2) << 30) + weight_bytes;
    const HANDLE job = CreateJobObjectW(nullptr, nullptr);
    SetInformationJobObject(job, JobObjectExtendedLimitInformation, &limits, sizeof limits);
    AssignProcessToJobObject(job, GetCurrentProcess());
#elif !defined(__SANITIZE_ADDRESS__)
    const rlim_t bytes = (rlim_t(2) << 30) + weight_bytes;
#ifdef __APPLE__  // which refuses a limit on memory
    std::thread([bytes] {
        for (rusage used; getrusage(RUSAGE_SELF, &used) || rlim_t(used.ru_maxrss) < bytes;) {
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
        std::fputs("it takes too much memory\n", stderr);
        std::_Exit(kRefused);
    }).detach();
#else
    const rlimit memory{bytes, bytes};
    setrlimit(RLIMIT_DATA, &memory);
#endif
    const rlimit seconds{10, 11};
    setrlimit(RLIMIT_CPU, &seconds);
#endif
}

// In words, since to a parent that ignores SIGCHLD every status reads 0.
[[noreturn]] void pass_file_trial() {
    std::fputs("\npassed\n", stderr);
    std::_Exit(0);
}

llama_model *load_without_weights(const std::string &path, bool vocabulary_only, bool with_head = false) {
    llama_model_params params = llama_model_default_params();
    params.load_mtp = with_head;
    params.vocab_only = vocabulary_only;
    params.no_alloc = !vocabulary_only;
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    params.use_extra_bufts = false;
    return llama_model_load_from_file(path.c_str(), params);
}

llama_context_params smallest_context() {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = 256;
    params.n_batch = params.n_ubatch = 2;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return params;
}

// The trial has passed once the step's graph is planned, since there are no weights to compute with.
void try_step(llama_context *context, llama_process_type type) {
    rehearse_graphs(pass_file_trial);
    llama_batch_ext *batch = llama_batch_ext_init(context);
    const llama_pos start[4] = {};
    llama_batch_ext_set_pos(batch, llama_batch_ext_add_token(batch, 0, 0), start);
    llama_process(context, type, batch);
}

// Making a context plans its graphs. If the engine declines to, it will tell the caller why.
void try_graphs(llama_model *model) {
    llama_context_params params = smallest_context();
    llama_context *context = llama_init_from_model(model, params);
    if (!context) return;
    if (llama_model_has_encoder(model)) return try_step(context, LLAMA_PROCESS_TYPE_ENCODE);  // planned only then
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_AUTO;
    params.embeddings = llama_pooling_type(context) > LLAMA_POOLING_TYPE_NONE;
    llama_init_from_model(model, params);
}

// Only a crash matters. What the engine declines, it will decline for the caller too.
void try_bitmap(mtmd_context *projector, const mtmd_bitmap *bitmap) {
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    const char *marker = mtmd_get_marker(projector);
    const mtmd_input_text text{marker, std::strlen(marker), false, true};
    if (mtmd_tokenize(projector, chunks, &text, &bitmap, 1)) return;
    for (size_t i = 0; i < mtmd_input_chunks_size(chunks); ++i) {
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, i);
        if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_TEXT) mtmd_encode_chunk(projector, chunk);
    }
}

}  // namespace

int try_model(const Arguments &arguments) {
    begin_file_trial();
    cap_resources();
    llama_model *model = load_without_weights(arguments.at(0), false);
    if (!model) return kRefused;
    try_graphs(model);
    pass_file_trial();
}

int try_vocabulary(const Arguments &arguments) {
    begin_file_trial();
    cap_resources();
    if (!load_without_weights(arguments.at(0), true)) return kRefused;
    pass_file_trial();
}

int try_head(const Arguments &arguments) {
    begin_file_trial();
    cap_resources();
    const bool is_own = arguments.at(0) == arguments.at(1), is_mtp = arguments.at(2) == "draft-mtp";
    llama_model *model = load_without_weights(arguments.at(1), false, is_own);
    llama_model *head = is_own ? model : load_without_weights(arguments.at(0), false, true);
    llama_context_params params = smallest_context();
    llama_context *target = model && head ? llama_init_from_model(model, params) : nullptr;
    params.ctx_other = target;
    if (is_mtp) params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    if (!target || !llama_init_from_model(head, params)) return kRefused;

    // Only some architectures can hand out the states that a head reads, and the others abort.
    llama_set_embeddings_nextn(target, true, false);
    for (uint32_t i = 0; i < llama_model_target_layer_ids_n(head); ++i) {
        const int32_t layer = llama_model_target_layer_ids(head)[i];
        const bool is_final_state = layer == llama_model_n_layer(model) && arguments.at(2) == "draft-eagle3";
        if (!is_final_state) llama_set_embeddings_layer_inp(target, layer, true);
    }
    try_step(target, LLAMA_PROCESS_TYPE_DECODE);
    return kRefused;
}

int try_projector(const Arguments &arguments) {
    begin_file_trial();
    // The engine reserves room for a projector's weights, even when it leaves them unread.
    cap_resources(std::filesystem::file_size(std::filesystem::u8path(arguments.at(0))));
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = false;
    if (mtmd_get_memory_usage(arguments.at(0).c_str(), params).backend_mem_usage.empty()) return kRefused;
    pass_file_trial();
}

int try_media(const Arguments &arguments) {
    begin_file_trial();
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = params.warmup = false;
    const llama_model *model = load_without_weights(arguments.at(1), true);
    mtmd_context *projector = model ? mtmd_init_from_file(arguments.at(0).c_str(), model, params) : nullptr;
    if (!projector) return kRefused;

    // A tensor of the wrong shape may happen to fit one size of input, or any with the same side.
    if (mtmd_support_vision(projector)) {
        for (const auto &[width, height] : {std::pair<uint32_t, uint32_t>{110, 50}, {100, 116}}) {
            const std::vector<unsigned char> black(3 * width * height);
            try_bitmap(projector, mtmd_bitmap_init(width, height, black.data()));
        }
    }
    if (mtmd_support_audio(projector)) {
        for (const size_t samples : {9000, 10500, 21000}) {
            const std::vector<float> silence(samples);
            try_bitmap(projector, mtmd_bitmap_init_from_audio(samples, silence.data()));
        }
    }
    pass_file_trial();
}

#ifdef __ELF__
// Takes the place of ggml's. Hashing a large vocabulary's merges would be half of a trial's time, and
// the engine asserts nothing of them but their type.
size_t gguf_get_arr_n(const gguf_context *file, int64_t key) {
    static const auto stock = reinterpret_cast<decltype(&gguf_get_arr_n)>(dlsym(RTLD_NEXT, __func__));
    const bool skipped = is_file_trial && gguf_get_key(file, key) == std::string("tokenizer.ggml.merges");
    return skipped ? std::min<size_t>(stock(file, key), 1) : stock(file, key);
}
#endif
