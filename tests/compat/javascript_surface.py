"""The names in llamarn 0.10.5, llama.node 1.7.15 and llama.rn 0.12.9.

Each option has a value that asks for something, and the keywords that this should give.
"""

import math
import re
from datetime import datetime, timezone

REFUSED = "refused"
JINJA = "{{ messages[0].content }}"
MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "ping"}}]
GBNF = 'root ::= "a"'
WORD = [{"type": 1, "value": "<call>", "token": -1}]


def same(**options):
    return [({name: value}, {name: value}) for name, value in options.items()]


def refused(**options):
    return [({name: value}, REFUSED) for name, value in options.items()]


def needless(**options):
    return [({name: value}, {}) for name, value in options.items()]


def defaults(cases):
    return [(options, {"defaults": keywords}) for options, keywords in cases]


BOTH = [
    *same(seed=5, grammar=GBNF, parallel_tool_calls=False),
    ({"n_keep": 3}, {"context_shift": True, "keep_tokens": 3}),
    ({"n_keep": -1}, {"context_shift": True}),
    ({"reasoning_format": "none"}, {"split_reasoning": False}),
    ({"spec_draft_n_max": 4}, {"max_draft": 4}),
    ({"speculative": {"enabled": True, "draft": {"n_max": 2}}}, {"max_draft": 2}),
]
ALIKE = [
    ({"chat_template": JINJA}, {"template": JINJA}),
    *needless(seed=-1, reasoning_format="deepseek", speculative=True, spec_draft_n_min=0),
    *needless(spec_type="draft-mtp", speculative="mtp", spec_draft_n_min=2),
    *needless(spec_draft_p_min=0.5, spec_draft_p_split=0.1, speculative={"types": ["none", "mtp"]}),
]

LOAD = [
    *defaults(BOTH),
    *ALIKE,
    ({"model": "file:///m.gguf"}, {"source": "/m.gguf"}),
    *same(n_ctx=64, n_batch=32, n_ubatch=16, vocab_only=True, devices=["CPU"], swa_full=True),
    *same(cache_type_k="f32", cache_type_v="f32", rope_freq_base=5e4, rope_freq_scale=0.5),
    *same(yarn_ext_factor=1, yarn_attn_factor=1, yarn_beta_fast=32, yarn_beta_slow=1),
    *needless(n_ctx=0, rope_freq_base=0, yarn_ext_factor=-1, n_gpu_layers=-1, use_mlock=False),
    ({"n_threads": 1}, {"threads": 1}),
    ({"n_parallel": 2}, {"parallel": 2}),
    ({"n_gpu_layers": 0}, {"gpu_layers": 0}),
    ({"n_gpu_layers": 99, "no_gpu_devices": True}, {"gpu_layers": 0}),
    ({"n_cpu_moe": 1}, {"cpu_experts": 1}),
    ({"cpu_mask": "0"}, {"cpus": [0]}),
    ({"cpu_strict": True}, {"pin_threads": True}),
    ({"use_mmap": False}, {"load_mode": "none"}),
    ({"use_mlock": True}, {"load_mode": "mmap_mlock"}),
    ({"use_mmap": False, "use_mlock": True}, {"load_mode": "mlock"}),
    ({"no_extra_bufts": True}, {"repack": False}),
    ({"flash_attn": True}, {"flash_attention": True}),
    ({"flash_attn": True, "flash_attn_type": "off"}, {"flash_attention": False}),
    ({"state_cache_budget_mb": 1.5}, {"checkpoint_bytes": 3 * 2**19}),
    ({"state_cache_max_checkpoints": 8}, {"max_checkpoints": 8}),
    ({"chunk_size": 32, "n_ubatch": 64}, {"n_ubatch": 32}),
    ({"prompt_chunk_gap_ms": 5}, {"prompt_pause": 0.005}),
    ({"prompt_chunk_gap_ms": 5, "is_cpu_only": True}, {"prompt_pause": 0.002}),
    ({"mmproj": "p.gguf"}, {"projector": "p.gguf"}),
    ({"lora": "a", "lora_scaled": 0.5}, {"adapters": {"a": 0.5}}),
    ({"lora": "a", "lora_list": [{"path": "b", "scaled": 2}]}, {"adapters": {"a": 1, "b": 2}}),
    ({"lora_adapters": [{"path": "a"}, {"path": "a", "scale": 2}]}, {"adapters": {"a": 3}}),
    ({"model_draft": "d.gguf"}, {"draft": "d.gguf"}),
    ({"draft_model": "d.gguf"}, {"draft": "d.gguf"}),
    ({"speculative": {"draft": {"path": "d.gguf"}}}, {"draft": "d.gguf"}),
    ({"draft_model": "d.gguf", "spec_type": "none"}, {"draft": False}),
    ({"speculative": False}, {"draft": False}),
    ({"embedding": True, "pooling_type": "cls", "ctx_shift": False}, {"pooling": "cls"}),
    ({"embedding": True, "embd_normalize": -1}, {"normalize": False}),
    ({"embedding": True, "pooling_type": "rank", "embd_normalize": 2, "n_ctx": 9}, {"n_ctx": 9}),
    ({"use_jinja": False, "chat_template": "llama3"}, {"template": "llama3"}),
    *defaults(
        [
            ({"ctx_shift": True}, {"context_shift": True}),
            ({"ctx_shift": False, "n_keep": 4}, {"context_shift": False}),
            ({"reasoning_budget": -1}, {"thinking": True}),
            ({"reasoning_budget": 7}, {"thinking": 7}),
            ({"parse_tool_calls": False}, {"tool_choice": "none"}),
        ]
    ),
    *needless(kv_unified=True, use_jinja=True, thinking_forced_open=True, lib_variant="default"),
    *needless(image_marker="<img>", capabilities=["vision-chat"], verbose=0, logits_all=False),
    *refused(verbose=1, logits_all=True, use_jinja=False, lib_variant="snapdragon"),
    *refused(is_model_asset=True, is_model_draft_asset=True, wasm={"threads": True}),
    *needless(spec_draft_n_gpu_layers=9, spec_draft_cache_type_k="f16"),
    *needless(spec_draft_cache_type_v="f16"),
]

COMPLETION = [
    *BOTH,
    *ALIKE,
    *same(prompt="Hi", messages=MESSAGES, tools=TOOLS, tool_choice="none", stop=["x"]),
    *same(temperature=0.5, top_k=3, top_p=0.5, min_p=0.1, typical_p=0.9, top_n_sigma=1),
    *same(xtc_threshold=0.2, xtc_probability=0.5, mirostat=2, mirostat_tau=4, mirostat_eta=0.2),
    *same(penalty_last_n=8, repeat_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.2),
    *same(dry_multiplier=0.8, dry_base=2, dry_allowed_length=3, dry_penalty_last_n=9),
    *same(dry_sequence_breakers=["\n"], ignore_eos=True, max_tokens=2, add_generation_prompt=False),
    ({"n_predict": 2}, {"max_tokens": 2}),
    ({"max_length": 2}, {"max_tokens": 2}),
    ({"typ_p": 0.9}, {"typical_p": 0.9}),
    ({"penalty_repeat": 1.1}, {"repeat_penalty": 1.1}),
    ({"penalty_freq": 0.1}, {"frequency_penalty": 0.1}),
    ({"penalty_present": 0.2}, {"presence_penalty": 0.2}),
    ({"repeat_last_n": -1}, {"penalty_last_n": 2**20}),
    ({"top_n_sigma": -1.0}, {"top_n_sigma": 0}),
    ({"n_probs": 2}, {"logprobs": 2}),
    ({"logit_bias": [[5, 1], [5, 2], [6, False]]}, {"logit_bias": {5: 3, 6: -math.inf}}),
    ({"reset_kv_cache": True}, {"cache": False}),
    ({"prompt": "Hi", "media_paths": []}, {"prompt": "Hi"}),
    (
        {"messages": MESSAGES, "prefill_text": "Well", "add_generation_prompt": False},
        {
            "messages": [*MESSAGES, {"role": "assistant", "content": "Well"}],
            "continue_final_message": True,
        },
    ),
    ({"chat_template_kwargs": {"a": 1}}, {"template_variables": {"a": 1}}),
    ({"now": "86400"}, {"now": datetime(1970, 1, 2, tzinfo=timezone.utc)}),
    (
        {"force_pure_content": True, "tool_choice": "auto"},
        {"split_reasoning": False, "tool_choice": "none"},
    ),
    ({"enable_thinking": False, "thinking_budget_tokens": 5}, {"thinking": False}),
    ({"enable_thinking": True, "thinking_budget_tokens": 5}, {"thinking": 5}),
    ({"thinking_budget_message": "Stop."}, {"thinking_message": "Stop."}),
    ({"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}},
        {"schema": {"const": 1}},
    ),
    ({"json_schema": '{"const": 1}'}, {"schema": {"const": 1}}),
    ({"json_schema": '{"const": 1}', "grammar": GBNF}, {"grammar": GBNF}),
    ({"grammar": GBNF, "grammar_lazy": False, "grammar_triggers": WORD}, {"grammar": GBNF}),
    (
        {
            "grammar": GBNF,
            "grammar_lazy": True,
            "grammar_triggers": [*WORD, {"type": 0, "token": 9}, {"type": 3, "value": "b|c"}],
        },
        {"grammar": GBNF, "grammar_triggers": ["<call>", 9, re.compile(r"^(?:b|c)\Z")]},
    ),
    ({"preserved_tokens": ["<s>"]}, {"show_tokens": ["<s>"]}),
    ({"speculative": {"enabled": False, "n_max": 3}}, {"max_draft": 0}),
    ({"messages": MESSAGES, "chat_parser": "x", "generation_prompt": "y"}, {"messages": MESSAGES}),
    *needless(n_predict=-1, n_probs=0, grammar="", response_format={"type": "text"}, jinja=True),
    *needless(stream=True, prompt_id="a", config_id="b", load_state_size=9),
    *needless(thinking_forced_open=True),
    (
        {
            "prompt": "Hi",
            "thinking_start_tag": "<t>",
            "thinking_end_tag": "</t>",
            "thinking_budget_tokens": 3,
        },
        {"prompt": "Hi", "thinking_tags": ("<t>", "</t>"), "thinking": 3},
    ),
    *refused(generation_prompt="y", chat_parser="x", prefill_text="Well", jinja=False),
    *refused(load_state_path="a", save_state_path="a", save_prompt_state_path="a"),
    *refused(save_state_size=9, n_threads=2, system_prompt="Be brief.", guide_tokens=[1]),
]

# The rest, by the heading under which the manual must have them.
OTHERS = {
    "Module": """initLlama loadLlamaModelInfo addModelLoadProgressListener phase progress loadModel
        onProgress getBackendDevicesInfo toggleNativeLog isNativeLogEnabled addNativeLogListener remove
        loadModule isLibVariantAvailable BuildInfo number commit LlamaParallelAPI clearWasmDownloadCache
        setContextLimit releaseAllLlama installJsi""",
    "Context": """completion completionSync stopCompletion setNThreads release tokenize content
        add_special with_pieces detokenize embedding input add_bos_token encoding_format model usage
        isMultimodalEnabled getSupportedModalities vision audio audioSampleRate embedImage normalize
        n_tokens transcribeAudio language segments start_s end_s visionReasoning raw_text runOnFrame
        maxSize detectTemplate saveSession loadSession n_vocab n_ctx n_embd getSystemInfo getModelInfo
        getUsedDevices isJinjaSupported isLlamaChatSupported getFormattedChat media_paths embd_normalize
        rerank clearCache clearData applyLoraAdapters removeLoraAdapters getLoadedLoraAdapters
        initMultimodal path use_gpu image_min_tokens image_max_tokens getMultimodalSupport
        releaseMultimodal initVocoder isVocoderEnabled releaseVocoder getFormattedAudioCompletion
        getAudioCompletionGuideTokens decodeAudioTokens bench tokenSize tokens_loaded prompt""",
    "Parallel mode": """enable disable configure isEnabled completion onToken requestId promise stop
        embedding rerank getStatus subscribeToStatus enableParallelMode disableParallelMode
        queueCompletion queueEmbedding queueRerank cancelRequest getParallelStatus
        subscribeParallelStatus unsubscribeParallelStatus""",
    "Messages": """role content tool_call_id name id reasoning_content text image_url audio_url
        input_audio format data url""",
    "Completion": """text tokens_predicted timings predicted_n predicted_ms prompt_n prompt_ms total_ms
        tool_calls id function name arguments choices index message finish_reason tool_call_parse_error
        content reasoning_content chat_format tokens_evaluated draft_tokens draft_tokens_accepted
        truncated context_full interrupted audio_tokens completion_probabilities probs tok_str prob
        prompt_per_token_ms prompt_per_second predicted_per_token_ms predicted_per_second stopped_eos
        stopped_limit stopped_word cache_n token accumulated_text stopping_word tokens_cached score
        document""",
    "Tokens and formatted chats": """tokens piece has_media bitmap_hashes chunk_pos chunk_pos_media
        type prompt media_paths grammar grammar_lazy grammar_triggers generation_prompt
        thinking_forced_open thinking_start_tag thinking_end_tag preserved_tokens additional_stops
        chat_parser""",
    "Model information": """n_params n_vocab n_context n_embd n_layers model_size_bytes description
        architecture quant_type gpuSupported optimalGpuLayers availableMemoryMB estimatedVramMB
        mmprojSizeMB suggestedChunkSize isCpuOnly samplingDefaults desc nEmbd nParams size is_recurrent
        is_hybrid metadata isChatTemplateSupported chatTemplates llamaChat jinja default defaultCaps
        toolUse toolUseCaps tools toolCalls systemRole parallelToolCalls backend type deviceName
        maxMemorySize gpu reasonNoGPU devices systemInfo androidLib""",
    "Status": """n_parallel active_slots queued_requests requests request_id type state prompt_length
        tokens_generated prompt_ms generation_ms tokens_per_second""",
    "Bench": """nKvMax nBatch nUBatch flashAttn isPpShared nGpuLayers nThreads nThreadsBatch pp tg pl nr
        nKv tPp speedPp tTg speedTg t speed""",
}
