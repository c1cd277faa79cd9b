"""The properties of the tiny models that other tests rely on, checked through the C API alone."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from tiny_models import KINDS, N_EMBD, N_PLACEHOLDER_TOKENS, WINDOW, tiny_model

from pyllama.capi import ffi, lib

NOISE = 1e-3  # rounding moves no log-probability this far
SIGNAL = 0.05  # one wrong token in memory moves some log-probability further

PROMPT = np.random.default_rng(0).integers(3, N_PLACEHOLDER_TOKENS, 1000).tolist()

every_kind = pytest.mark.parametrize("architecture", KINDS.values(), ids=KINDS)


@contextlib.contextmanager
def loaded(path):
    params = lib.llama_model_default_params()
    params.n_gpu_layers = 0
    model = lib.llama_model_load_from_file(os.fsencode(path), params)
    assert model, f"the engine refused {path}"
    try:
        yield model
    finally:
        lib.llama_model_free(model)


@pytest.fixture(scope="module")
def load():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda path: stack.enter_context(loaded(path)))


class Sequence:
    """Sequence 0 of a context of its own, set up for exact arithmetic."""

    def __init__(self, model, **options):
        params = lib.llama_context_default_params()
        params.n_ctx = params.n_batch = 1024
        params.n_threads = params.n_threads_batch = 1
        params.type_k = params.type_v = lib.GGML_TYPE_F32
        params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.swa_full = False
        for name, value in options.items():
            setattr(params, name, value)
        self.context = lib.llama_init_from_model(model, params)
        assert self.context
        self.n_vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        self.length = 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        lib.llama_free(self.context)

    def process(self, tokens, start, process_type):
        batch = lib.llama_batch_ext_init(self.context)
        for index, token in enumerate(tokens):
            assert lib.llama_batch_ext_add_token(batch, 0, token) == index
            lib.llama_batch_ext_set_pos(batch, index, [start + index])
        lib.llama_batch_ext_set_output_logits(batch, len(tokens) - 1, True)
        status = lib.llama_process(self.context, process_type, batch)
        lib.llama_batch_ext_free(batch)
        assert status == 0

    def encode(self, tokens):
        self.process(tokens, 0, lib.LLAMA_PROCESS_TYPE_ENCODE)

    def read(self, tokens):
        """Append the tokens, and return the log-probabilities of the next one."""
        self.process(tokens, self.length, lib.LLAMA_PROCESS_TYPE_DECODE)
        self.length += len(tokens)
        logits = floats(lib.llama_get_logits_ith(self.context, -1), self.n_vocab)
        return logits - np.log(np.exp(logits).sum())

    def take_partial_state(self, other):
        """Replace the window or the recurrent state with another's, and keep full attention's."""
        flags = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        size = lib.llama_state_seq_get_size_ext(other.context, 0, flags)
        state = ffi.new("uint8_t[]", size)
        assert lib.llama_state_seq_get_data_ext(other.context, state, size, 0, flags) == size
        assert lib.llama_state_seq_set_data_ext(self.context, state, size, 0, flags) == size


def floats(pointer, count):
    assert pointer
    return np.frombuffer(ffi.buffer(pointer, 4 * count), np.float32).astype(np.float64)


def logprobs(model, tokens, chunk=1024, **options):
    with Sequence(model, **options) as sequence:
        return [sequence.read(tokens[i : i + chunk]) for i in range(0, len(tokens), chunk)][-1]


@pytest.fixture(scope="module")
def after_prompt(load):
    return functools.cache(lambda architecture: logprobs(load(tiny_model(architecture)), PROMPT))


def edited(tokens, back):
    return [*tokens[: -back - 1], tokens[-back - 1] - 1, *tokens[-back:]]


def distance(left, right):
    return np.abs(left - right).max()


def tokenize(model, text, *, add_special=False, parse_special=True):
    vocab, data, tokens = lib.llama_model_get_vocab(model), text.encode(), ffi.new("int32_t[64]")
    count = lib.llama_tokenize(vocab, data, len(data), tokens, 64, add_special, parse_special)
    return list(tokens[0:count])


def meta(model, key):
    text = ffi.new("char[256]")
    found = lib.llama_model_meta_val_str(model, key.encode(), text, len(text)) >= 0
    return ffi.string(text).decode() if found else None


@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_sees_the_named_kind(load, kind):
    model = load(tiny_model(KINDS[kind]))
    assert lib.llama_model_n_ctx_train(model) == 4096
    assert lib.llama_model_n_swa(model) == (WINDOW if kind == "sliding" else 0)
    assert lib.llama_model_is_recurrent(model) == (kind == "recurrent")
    assert lib.llama_model_is_hybrid(model) == (kind == "hybrid")


@every_kind
@pytest.mark.parametrize("back", [20, 150])
def test_one_earlier_token_moves_the_output(load, after_prompt, architecture, back):
    changed = logprobs(load(tiny_model(architecture)), edited(PROMPT, back))
    assert distance(changed, after_prompt(architecture)) > SIGNAL


@every_kind
@pytest.mark.parametrize("chunk", [37, 999])
def test_splitting_a_prompt_barely_moves_the_output(load, after_prompt, architecture, chunk):
    split = logprobs(load(tiny_model(architecture)), PROMPT, chunk)
    assert distance(split, after_prompt(architecture)) < NOISE


@pytest.mark.parametrize(
    "architecture", ["gemma2", "gemma3", "gpt-oss", "jamba", "granitehybrid", "falcon-h1", "lfm2"]
)
def test_both_halves_of_the_memory_matter(load, architecture):
    model, prompt = load(tiny_model(architecture)), PROMPT[:300]
    changed = edited(prompt, 2 if architecture == "lfm2" else 20)  # its state is two tokens long
    with Sequence(model) as mixed, Sequence(model) as donor:
        mixed.read(prompt[:-1])
        donor.read(changed[:-1])
        mixed.take_partial_state(donor)
        result = mixed.read(prompt[-1:])
    assert distance(result, logprobs(model, prompt)) > SIGNAL  # only the partial state differs
    assert distance(result, logprobs(model, changed)) > SIGNAL  # only full attention's differs


def test_a_long_prompt_overwrites_the_window(load):
    with Sequence(load(tiny_model(KINDS["sliding"])), n_ubatch=64) as sequence:
        sequence.read(PROMPT)
        assert lib.llama_memory_seq_pos_min(lib.llama_get_memory(sequence.context), 0) > 0


@every_kind
def test_greedy_output_is_varied_and_clear_of_ties(load, architecture):
    tokens, margins = [], []
    with Sequence(load(tiny_model(architecture))) as sequence:
        scores = sequence.read(PROMPT[:10])
        for _ in range(48):
            second, first = np.partition(scores, -2)[-2:]
            margins.append(first - second)
            tokens.append(int(scores.argmax()))
            scores = sequence.read(tokens[-1:])
    assert scores.std() > 2
    assert len(set(tokens)) > 36
    assert min(margins) > NOISE


@pytest.mark.parametrize("kind", ["attention", "sliding", "hybrid"])
def test_the_cache_can_be_quantized(load, kind):
    model = load(tiny_model(KINDS[kind]))
    q8_0, flash = lib.GGML_TYPE_Q8_0, lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
    rounded = logprobs(model, PROMPT[:50], type_k=q8_0, type_v=q8_0, flash_attn_type=flash)
    assert 0 < distance(rounded, logprobs(model, PROMPT[:50])) < 1


def test_gpt2_has_learned_positions(load):
    # With no positions, attention over copies of one token would give the same for any count.
    model = load(tiny_model("gpt2", vocab="test", n_ctx_train=64))
    assert distance(logprobs(model, [5] * 64), logprobs(model, [5] * 63)) > SIGNAL


def test_bert_embeds_with_no_memory(load):
    model = load(tiny_model("bert", vocab="bert-bge", template=None))
    with Sequence(model, embeddings=True) as sequence:
        assert not lib.llama_get_memory(sequence.context)
        embeddings = []
        for text in ("dog bites man", "man bites dog"):
            sequence.encode(tokenize(model, text, add_special=True))
            embeddings.append(floats(lib.llama_get_embeddings_seq(sequence.context, 0), N_EMBD))
    assert distance(*embeddings) > SIGNAL


def test_t5_decodes_from_what_it_encoded(load):
    model, results = load(tiny_model("t5", vocab="test")), []
    for source in (PROMPT[:30], edited(PROMPT[:30], 20)):
        with Sequence(model) as sequence:
            sequence.encode(source)
            results.append(sequence.read([lib.llama_model_decoder_start_token(model)]))
    assert distance(*results) > SIGNAL


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "qwen2"])  # only the last has the markers
def test_chatml_markers_are_control_tokens(load, name):
    model = load(tiny_model("llama", vocab=name))
    vocab = lib.llama_model_get_vocab(model)
    start, end = tokenize(model, "<|im_start|><|im_end|>")
    assert lib.llama_vocab_is_control(vocab, start)
    assert not lib.llama_vocab_is_eog(vocab, start)
    assert lib.llama_vocab_is_eog(vocab, end)


def test_extra_tokens_have_their_types(load):
    model = load(tiny_model("llama", extra_tokens={"<ctl>": "control", "<usr>": "user"}))
    assert tokenize(model, "<ctl><usr>") == [32002, 32003]
    plain = tokenize(model, "<ctl><usr>", parse_special=False)
    assert (32002 in plain, 32003 in plain) == (False, True)


def test_a_duplicate_token_is_refused():
    with pytest.raises(ValueError, match="already has '</s>'"):
        tiny_model("llama", extra_tokens={"</s>": "control"})


@pytest.mark.parametrize("name", ["test", "none"])
def test_placeholder_vocabularies_have_no_special_tokens(load, name):
    model = load(tiny_model("llama", vocab=name, template=None))
    vocab = lib.llama_model_get_vocab(model)
    assert lib.llama_vocab_type(vocab) == getattr(lib, f"LLAMA_VOCAB_TYPE_{name.upper()}")
    assert lib.llama_vocab_bos(vocab) == lib.llama_vocab_eos(vocab) == -1
    assert not lib.llama_model_chat_template(model, ffi.NULL)
    assert len(logprobs(model, PROMPT[:5])) == N_PLACEHOLDER_TOKENS


def test_metadata_sets_and_removes_keys(load):
    changes = {"tokenizer.ggml.add_bos_token": False, "general.name": None, "some.ratio": 0.5}
    plain, changed = load(tiny_model("llama")), load(tiny_model("llama", metadata=changes))
    assert tokenize(plain, "", add_special=True) == [1]
    assert tokenize(changed, "", add_special=True) == []
    assert (meta(plain, "general.name"), meta(changed, "general.name")) == ("tiny-llama", None)
    assert float(meta(changed, "some.ratio")) == 0.5


def test_shards_hold_the_same_model(load):
    whole, first = tiny_model("llama", vocab="test"), tiny_model("llama", vocab="test", shards=3)
    assert first.name.endswith("-00001-of-00003.gguf")
    assert all(gguf.GGUFReader(path).tensors for path in first.parent.iterdir())
    assert distance(logprobs(load(first), PROMPT[:5]), logprobs(load(whole), PROMPT[:5])) == 0


def test_the_seed_decides_the_weights():
    def weights(**options):
        reader = gguf.GGUFReader(tiny_model("llama", vocab="none", **options))
        return b"".join(tensor.data.tobytes() for tensor in reader.tensors)

    assert weights() == weights(template=None) != weights(seed=1)


FORK_SCRIPT = """
import os, sys, tiny_models
path = tiny_models.tiny_model("llama", vocab="none")
if os.fork() == 0:
    sys.exit()
os.wait()
assert path.exists() and tiny_models.tiny_model("llama", vocab="none") == path
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_files_outlive_a_forked_child_but_not_their_process(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", FORK_SCRIPT]
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
    assert not list(tmp_path.iterdir())
