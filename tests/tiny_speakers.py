"""Seeded random-weight speech models. Each is a file with its projector beside it, and makes noise.

| Family    | How it makes sound                                 | Voices           |
|-----------|----------------------------------------------------|------------------|
| soprano   | samples tokens, and decodes them when they end     | none             |
| pockettts | a frame at a time with no tokens, 8 frames a piece | imitates         |
| qwen3tts  | samples a token and then the rest of each frame    | imitates         |
| tiny-voca | all at once, from the phonemes of its template     | named, and speed |
"""

import string
from pathlib import Path

import numpy as np
from gguf import TokenType
from tiny import attending
from tiny.files import new_path, write
from tiny.weights import HEAD_SIZE, N_EMBD, N_FF, N_HEAD, Model, Weights

WIDTH = 32
VOICES = ("Mia", "Abe", "Zoe")  # the default first
# It drops what is not a letter, and so shows whether it was applied, and with which variables.
PHONEMES = (
    "{% if language == 'xx' %}{{ raise_exception('there is no language xx') }}{% endif %}"
    "{% if language == 'de' %}j a {% endif %}"
    "{% for word in (messages[0].content | lower).split() %}"
    "{% for i in range(word | length) %}{% set letter = word[i:i + 1] %}"
    "{% if letter in 'abcdefghijklmnopqrstuvwxyz.' %}{{ letter }} "
    "{% endif %}{% endfor %}{% if not loop.last %}<sp> {% endif %}{% endfor %}"
)

_written: dict[str, Path] = {}


def tiny_speaker(family, metadata=None):
    """Calls share the files: damage only a copy."""
    if (key := repr((family, metadata))) not in _written:
        projector = Weights("clip", 0)
        model = FAMILIES[family](projector)
        path = new_path(f"tiny-{family}-F32.gguf")
        write(projector_of(path), projector.fields, projector.tensors)
        _written[key] = write(path, model.fields | (metadata or {}), model.tensors)
    return _written[key]


def projector_of(path):
    return path.with_name(f"mmproj-{path.name}")


def _model(architecture, controls, ordinary, codec=()):
    """The first two control tokens are the unknown one and the end. Those of a `codec` come last."""
    spelled = [f"<0x{byte:02X}>" for byte in range(256)]
    types = [TokenType.CONTROL] * len(controls) + [TokenType.NORMAL] * len(ordinary)
    types += [TokenType.BYTE] * len(spelled) + [TokenType.CONTROL] * len(codec)
    model = Model(architecture, 0, 4096, np.array(types))
    vocabulary = {
        "model": "llama",
        "tokens": [*controls, *ordinary, *spelled, *codec],
        "token_type": list(map(int, types)),
        "scores": [0.0] * len(types),
        "unknown_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
    }
    model.fields |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return model


def _sizes(projector, modality, kind, width, layers=1):
    projector.set("", **{f"has_{modality.replace('.', '_')}_encoder": True})
    projector.set(f"{modality}.", projector_type=kind, projection_dim=N_EMBD, block_count=layers)
    projector.set(f"{modality}.", embedding_length=width, feed_forward_length=N_FF)
    projector.set(f"{modality}.attention.", head_count=N_HEAD, layer_norm_epsilon=1e-5)


def _soprano(projector):
    model = _model("qwen3", ["[UNK]", "[STOP]", "[TEXT]", "[START]"], string.ascii_letters)
    attending.qwen3(model)
    # One large direction in every state gives the end a steady chance, whatever came before.
    model.linear("output", N_EMBD, len(model.token_types), gain=0.5)
    model.tensors["token_embd.weight"][:, 0] = 30
    model.tensors["output.weight"][:, 0] = 0
    model.tensors["output.weight"][1] = 0.2 * np.eye(N_EMBD)[0]
    _sizes(projector, "gen.audio", "soprano", WIDTH)
    projector.linear("a.gen.wav.input", N_EMBD, WIDTH, bias=True)
    block = "a.gen.wav.up.blk.0"
    projector.convolution(f"{block}.dwconv.weight", WIDTH, 1, 3)
    projector.random(f"{block}.dwconv.bias", WIDTH, std=0.02)
    projector.linear(f"{block}.pw1", WIDTH, N_FF, bias=True)
    projector.linear(f"{block}.pw2", N_FF, WIDTH, bias=True)
    projector.random(f"{block}.gamma", WIDTH)
    for name in ("a.gen.wav.norm", f"{block}.norm", "a.gen.wav.output_norm"):
        projector.norm(name, WIDTH, bias=True)
    projector.linear("a.gen.wav.output", WIDTH, 2048 + 2, bias=True)
    return model


def _voca_stack(weights, prefix, count):
    for layer in (f"{prefix}blk.{index}" for index in range(count)):
        for name in ("q", "k", "v", "output"):
            weights.linear(f"{layer}.attn_{name}", N_EMBD, N_EMBD, bias=True)
        weights.random(f"{layer}.ssm_conv1d.weight", N_EMBD, 7, std=0.3)
        weights.random(f"{layer}.ssm_conv1d.bias", N_EMBD, std=0.02)
        weights.linear(f"{layer}.ffn_up", N_EMBD, N_FF, bias=True)
        weights.linear(f"{layer}.ffn_down", N_FF, N_EMBD, bias=True)
        for name in ("attn_norm", "ffn_norm"):
            weights.norm(f"{layer}.{name}", bias=True)
    weights.norm(f"{prefix}output_norm", bias=True)


def _tiny_voca(projector):
    model = _model("tiny-voca", ["<unk>", "<eos>", "<bos>", "<sp>"], string.ascii_lowercase + ".")
    model.set("attention.", causal=False)
    model.fields["tokenizer.chat_template.tts"] = PHONEMES
    _voca_stack(model, "", len(model.layers(1)))
    _sizes(projector, "gen.audio", "tiny_voca", N_EMBD, layers=5)
    projector.set("gen.audio.", default_voice=VOICES[0])
    _voca_stack(projector, "a.gen.prosody.", 2)
    _voca_stack(projector, "a.gen.acoustic.", 5)
    projector.random("a.gen.tok_embd.weight", len(model.token_types), N_EMBD)
    projector.random("a.gen.stress_embd.weight", 3, N_EMBD)
    projector.tensors["a.gen.token_class"] = (model.token_types == TokenType.NORMAL).astype("f4")
    for index in (1, 2):
        projector.random(f"a.gen.dur.conv{index}.weight", N_EMBD, N_EMBD, 3, std=0.07)
        projector.random(f"a.gen.dur.conv{index}.bias", N_EMBD, std=0.02)
        projector.norm(f"a.gen.dur.norm{index}", bias=True)
    heads = {"dur.out": 2, "prosody_head": 3, "voc.harmonic": 98, "voc.noise": 36}
    for name, size in heads.items():
        projector.linear(f"a.gen.{name}", N_EMBD, size, gain=0.2, bias=True)
    projector.tensors["a.gen.dur.out.bias"] += 1.1  # about two frames a phoneme
    for name in ("frame_pos", "prosody_proj"):
        projector.linear(f"a.gen.{name}", 3, N_EMBD, bias=True)
    for voice in VOICES:
        projector.random(f"voice.{voice}", 2 * N_EMBD)
    return model


def _convolution(projector, name, n_out, n_in, size, gain=1.0):
    projector.convolution(f"{name}.weight", n_out, n_in, size, gain=gain)
    projector.random(f"{name}.bias", n_out, std=0.02)


def _mimi(projector, seanet, layer, strides, n_in, n_out, gain):
    channels = 4
    _convolution(projector, f"{seanet}.conv_in", channels, n_in, 3)
    for index, stride in enumerate(strides):
        for name, size in {"res_conv1": 3, "res_conv2": 1, "scale_conv": 2 * stride}.items():
            _convolution(projector, f"{seanet}.blk.{index}.{name}", channels, channels, size)
    _convolution(projector, f"{seanet}.conv_out", n_out, channels, 3, gain)
    for name in ("q", "k", "v", "out"):
        projector.linear(f"{layer}.attn_{name}", WIDTH, WIDTH)
    projector.linear(f"{layer}.ffn_up", WIDTH, N_FF)
    projector.linear(f"{layer}.ffn_down", N_FF, WIDTH)
    for index in (1, 2):
        projector.norm(f"{layer}.ln{index}", WIDTH, bias=True)
        projector.norm(f"{layer}.ls{index}", WIDTH, gain=0.3)


def _pocket(projector):
    model = _model("pockettts", ["<unk>", "</s>", "<|audio_bos|>"], [*string.ascii_letters, "▁"])
    [layer] = model.layers(1)
    for name in ("q", "k", "v", "output"):
        model.linear(f"{layer}.attn_{name}", N_EMBD, N_EMBD)
    model.linear(f"{layer}.ffn_up", N_EMBD, N_FF)
    model.linear(f"{layer}.ffn_down", N_FF, N_EMBD)
    for name in (f"{layer}.attn_norm", f"{layer}.ffn_norm", "output_norm"):
        model.norm(name, bias=True)

    _sizes(projector, "audio", "pockettts_spkenc", WIDTH)
    projector.set("audio.", num_mel_bins=1)
    _mimi(projector, "a.seanet", "a.blk.0", (4, 5, 6), 1, WIDTH, 1.0)
    projector.convolution("a.downsample.conv.weight", WIDTH, WIDTH, 32)
    projector.linear("a.speaker_proj", WIDTH, N_EMBD)

    _sizes(projector, "gen.audio", "pockettts_gen", WIDTH)
    projector.set("gen.audio.", model_variant="english")
    _mimi(projector, "a.gen.wav.seanet", "a.gen.wav.tfm.blk.0", (6, 5, 4), WIDTH, 1, 3.0)
    projector.convolution("a.gen.wav.upsample.weight", WIDTH, 1, 32)
    sizes = {"input_proj": WIDTH, "cond_embd": N_EMBD, "final.proj": WIDTH}
    for index in (0, 1):
        sizes |= {f"time.{index}.up": 8, f"time.{index}.down": WIDTH}
        projector.random(f"a.gen.flow.time.{index}.freqs", 4)
        projector.random(f"a.gen.flow.time.{index}.norm", WIDTH)
    for name, n_in in (sizes | {"blk.0.up": WIDTH, "blk.0.down": WIDTH}).items():
        projector.linear(f"a.gen.flow.{name}", n_in, WIDTH, bias=True)
    projector.norm("a.gen.flow.blk.0.norm", WIDTH, bias=True)
    projector.linear("a.gen.flow.blk.0.ada", WIDTH, 3 * WIDTH, bias=True)
    projector.linear("a.gen.flow.final.ada", WIDTH, 2 * WIDTH, bias=True)
    projector.linear("a.gen.out_eos", N_EMBD, 1, gain=0, bias=True)
    projector.tensors["a.gen.out_eos.bias"] -= 10  # so the text's length sets the sound's
    projector.linear("a.gen.input_linear", WIDTH, N_EMBD, gain=0.3)  # or rounding snowballs
    projector.linear("a.gen.wav.quant_out", WIDTH, WIDTH)
    projector.random("a.gen.emb_mean", WIDTH, std=0.1)
    projector.random("a.gen.emb_std", WIDTH, mean=1, std=0.1)
    return model


def _gated_layer(projector, layer, width):
    for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down"):
        projector.linear(f"{layer}.{name}", width, width)
    for index in (1, 2):
        projector.norm(f"{layer}.ln{index}", width)


def _qwen_voice_encoder(projector):
    width = 16
    _sizes(projector, "audio", "qwen3tts_spkenc", width, layers=3)
    projector.set("audio.", num_mel_bins=128)
    _convolution(projector, "a.conv1d.0", width, 128, 5)
    for block in (f"a.blk.{index}" for index in (1, 2, 3)):
        for name in ("conv_pw1", "conv_pw2", "se_conv1", "se_conv2"):
            _convolution(projector, f"{block}.{name}", width, width, 1)
        for index in range(7):
            _convolution(projector, f"{block}.res2.{index}", width // 8, width // 8, 3)
    for name, inputs in {"conv_out": 3, "asp_tdnn": 3, "asp_attn": 1}.items():
        _convolution(projector, f"a.{name}", width, inputs * width, 1)
    _convolution(projector, "mm.a.fc", N_EMBD, 2 * width, 1)


def _qwen_decoder(projector, n_codes, n_books):
    wav, channels = "a.gen.wav", 4

    def snake(name):
        projector.random(f"{name}.alpha", channels, mean=1, std=0.1)
        projector.random(f"{name}.beta", channels, mean=0.3, std=0.1)

    def transposed(name, size):
        projector.random(f"{name}.weight", channels, channels, size, std=0.4)
        projector.random(f"{name}.bias", channels, std=0.02)

    for name, books in {"first": (), "rest": (n_books,)}.items():
        projector.random(f"{wav}.quant.{name}.codebook.weight", *books, n_codes, WIDTH)
        projector.linear(f"{wav}.quant.{name}.in_proj", WIDTH, WIDTH)
        projector.linear(f"{wav}.quant.{name}.out_proj", WIDTH, WIDTH)
    _convolution(projector, f"{wav}.pre_conv", WIDTH, WIDTH, 3)
    projector.linear(f"{wav}.tfm.in_proj", WIDTH, WIDTH, bias=True)
    for layer in (f"{wav}.tfm.blk.{index}" for index in range(8)):
        _gated_layer(projector, layer, WIDTH)
        for index in (1, 2):
            projector.norm(f"{layer}.ls{index}", WIDTH, gain=0.1)
    projector.norm(f"{wav}.tfm.output_norm", WIDTH)
    projector.linear(f"{wav}.tfm.out_proj", WIDTH, channels, bias=True)
    for block in (f"{wav}.up.blk.{index}" for index in range(2)):
        transposed(f"{block}.conv", 2)
        _convolution(projector, f"{block}.dwconv", channels, 1, 3)
        projector.norm(f"{block}.norm", channels, bias=True)
        projector.linear(f"{block}.pw1", channels, WIDTH, bias=True)
        projector.linear(f"{block}.pw2", WIDTH, channels, bias=True)
        projector.random(f"{block}.gamma", channels, std=0.1)
    _convolution(projector, f"{wav}.dac.entry", channels, channels, 3)
    for block in (f"{wav}.dac.blk.{index}" for index in range(4)):
        snake(f"{block}.snake")
        transposed(f"{block}.conv", 4)
        for unit in (f"{block}.res.{index}" for index in range(3)):
            for index, size in {1: 3, 2: 1}.items():
                snake(f"{unit}.act{index}")
                _convolution(projector, f"{unit}.conv{index}", channels, channels, size, 0.3)
    snake(f"{wav}.dac.post_snake")
    _convolution(projector, f"{wav}.dac.post_conv", 1, channels, 3, 0.1)


def _qwen3tts(projector):
    n_codes, n_books = 32, 3
    marks = ["bos", "pad", "think", "think_bos", "think_eos", "language_english", "language_german"]
    codec = [f"<|codec_{name}|>" for name in (*range(n_codes), *marks, "eos_token")]
    controls = ["<unk>", "<|im_end|>", "<|im_start|>", "<tts_pad>"]
    model = _model("qwen3tts", [*controls, "<tts_text_bos>", "<tts_text_eod>"], "AHio", codec)
    end = len(model.token_types) - 1
    model.fields["tokenizer.ggml.eos_token_id"] = end
    model.fields["tokenizer.ggml.suppress_tokens"] = list(range(end - len(marks), end))
    model.set("rope.", dimension_count=HEAD_SIZE, dimension_sections=[6, 5, 5, 0])
    attending.qwen3(model)
    # The head has rows for the codec alone. The end has a steady chance, as Soprano's has.
    model.linear("output", N_EMBD, len(codec))
    model.tensors["token_embd.weight"][:, 0] = 10
    model.tensors["output.weight"][:, 0] = 0
    model.tensors["output.weight"][-1] = 0.05 * np.eye(N_EMBD)[0]

    _qwen_voice_encoder(projector)
    _sizes(projector, "gen.audio", "qwen3tts_gen", N_EMBD)
    projector.set("gen.audio.attention.", head_count_kv=N_HEAD)
    _gated_layer(projector, "a.gen.code.blk.0", N_EMBD)
    projector.norm("a.gen.code.output_norm")
    projector.random("a.gen.code.out_embd.weight", len(codec), N_EMBD)
    projector.random("a.gen.code.embd.weight", n_books, n_codes, N_EMBD)
    projector.random("a.gen.code.head.weight", n_books, n_codes, N_EMBD, std=0.2)
    _qwen_decoder(projector, n_codes, n_books)
    return model


FAMILIES = {
    "soprano": _soprano,
    "pockettts": _pocket,
    "qwen3tts": _qwen3tts,
    "tiny-voca": _tiny_voca,
}
