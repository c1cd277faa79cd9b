// Says a few frames. Most of the graphs that make sound are built only then, from what the model has computed.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

#include "llama.h"
#include "mtmd-helper.h"
#include "trials.h"

namespace {

constexpr int kFrames = 4;
constexpr int kTokens = 512;

// The likeliest that does not end the speech.
llama_token next_token(llama_context *context) {
    const llama_vocab *vocab = llama_model_get_vocab(llama_get_model(context));
    const float *row = llama_get_logits_ith(context, -1);
    if (!row) return LLAMA_TOKEN_NULL;
    std::vector<float> logits(row, row + llama_vocab_n_tokens(vocab));
    int32_t count = 0;
    const llama_token *suppressed = llama_vocab_get_suppress_tokens(vocab, &count);
    for (int32_t i = 0; i < count; ++i) {
        if (size_t(suppressed[i]) < logits.size()) logits[suppressed[i]] = -INFINITY;
    }
    for (size_t token = 0; token < logits.size(); ++token) {
        if (llama_vocab_is_eog(vocab, token)) logits[token] = -INFINITY;
    }
    return std::max_element(logits.begin(), logits.end()) - logits.begin();
}

bool speaks(llama_context *context, mtmd_context *projector) {
    mtmd_helper_gen_audio *pipeline = mtmd_helper_gen_audio_init(context, projector);
    // Words to some models, and phonemes to others. LFM3's template would add the token.
    const bool needs_start = mtmd_gen_audio_get_info(projector).type == MTMD_GEN_AUDIO_TYPE_LFM3A;
    const std::string prompt = needs_start ? "Hi.<|audio_start|>" : "b i t .";
    mtmd_helper_gen_audio_inp input = mtmd_helper_gen_audio_inp_default();
    input.prompt = prompt.c_str();
    input.prompt_len = prompt.size();
    input.seed = 0;
    if (const char *voice = mtmd_gen_audio_voice_name(projector, 0)) input.speaker_ref = mtmd_gen_audio_get_voice(projector, voice);
    if (!pipeline || mtmd_helper_gen_audio_set_input(pipeline, &input)) return false;
    while (const int left = mtmd_helper_gen_audio_step_prompt(pipeline, llama_n_batch(context))) {
        if (left < 0) return false;
    }
    const float *state = llama_get_embeddings_ith(context, -1);
    bool has_ended = false;
    for (int frame = 0; frame < kFrames && state && !has_ended; ++frame) {
        const float *next = nullptr;
        if (mtmd_helper_gen_audio_step_gen(pipeline, next_token(context), state, &next, &has_ended)) return false;
        state = next;
    }
    int32_t rate;
    const char *data;
    size_t size;
    return !mtmd_helper_gen_audio_get_output(pipeline, &rate, &data, &size, nullptr);
}

}  // namespace

int try_speech(const Arguments &arguments) {
    const int threads = std::stoi(arguments.at(2));
    llama_model_params loading = llama_model_default_params();
    loading.use_extra_bufts = false;  // so the weights stay mapped, and are shared with the parent
    llama_model *model = llama_model_load_from_file(arguments.at(1).c_str(), loading);
    if (!model) return kRefused;

    llama_context_params sizes = llama_context_default_params();
    sizes.n_ctx = 2 * kTokens;
    sizes.n_batch = sizes.n_ubatch = kTokens;
    sizes.n_seq_max = 2;  // for guidance
    sizes.kv_unified = sizes.embeddings = true;
    sizes.pooling_type = LLAMA_POOLING_TYPE_NONE;
    sizes.n_threads = sizes.n_threads_batch = threads;
    llama_context *context = llama_init_from_model(model, sizes);

    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = params.warmup = false;
    params.n_threads = threads;
    mtmd_context *projector = mtmd_init_from_file(arguments.at(0).c_str(), model, params);
    if (!context || !projector || !speaks(context, projector)) return kRefused;
    std::fputs("\npassed\n", stderr);
    return 0;
}
