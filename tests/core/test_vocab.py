"""Text to tokens and back."""

import json
import re
import unicodedata

import numpy as np
import pytest
from core.helpers import exact_context, feed
from support import run_python
from tiny_models import VOCAB_FOLDER, tiny_model

import pyllama as pl
from pyllama.capi import ffi, lib

NAMES = sorted(path.stem.removeprefix("ggml-vocab-") for path in VOCAB_FOLDER.glob("*.gguf"))
SEPARATOR = "\n__ggml_vocab_test__\n"
LOSSLESS = ["llama-spm", "gpt-2", "deepseek-coder"]


def path_of(name, suffix=""):
    return VOCAB_FOLDER / f"ggml-vocab-{name}.gguf{suffix}"


def load(name):
    return pl.Model(path_of(name), vocab_only=True).vocab


def whole(vocab, text, add_special, parse_special):
    """What the engine gives for a text in one piece."""
    data = text.encode()
    tokens = ffi.new("llama_token[]", len(data) + 8)
    count = lib.llama_tokenize(
        vocab.handle, data, len(data), tokens, len(tokens), add_special, parse_special
    )
    return list(tokens[0:count])


def as_composed(name, text):
    """Qwen's own tokenizers start with NFC, and the engine's do not."""
    return unicodedata.normalize("NFC", text) if name.startswith("qwen") else text


def test_upstream_has_its_vocabularies():
    assert sum(path_of(name, ".out").exists() for name in NAMES) >= 15


@pytest.mark.parametrize("name", NAMES)
def test_tokens_equal_upstreams(name):
    vocab = load(name)
    source = path_of(name, ".inp") if path_of(name, ".inp").exists() else path_of("gpt-2", ".inp")
    texts = source.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    if path_of(name, ".out").exists():
        lines = path_of(name, ".out").read_text().splitlines()
        expected = [list(map(int, line.split())) for line in lines]
        for text, tokens in zip(texts, expected, strict=True):
            composed = as_composed(name, text)
            if composed != text:
                tokens = vocab.encode(composed, add_special=False)
            assert vocab.encode(text, add_special=False) == tokens

    # These reach the engine in pieces, and that must not show.
    specials = sorted(vocab.control_tokens)[-5:] + sorted(vocab.user_defined_tokens)[-5:]
    marks = [vocab.piece(token, special=True).decode() for token in specials]
    marked = "".join(f"{texts[i % 20]}{' ' * (i % 3)}{marks[i % len(marks)]}" for i in range(600))
    unbroken = json.dumps([{"key": f"value{i}"} for i in range(300)], separators=(",", ":"))
    plain = ["word " * 900, "".join(texts) * 5]
    cases = [(marked, True), (marked, False), (unbroken, True), *((text, False) for text in plain)]
    for text, flag in cases:
        tokens = vocab.encode(text, add_special=flag, parse_special=flag)
        assert tokens == whole(vocab, as_composed(name, text), flag, flag)


LONG_RUNS = """
    import sys, time, pyllama as pl
    from concurrent.futures import ThreadPoolExecutor

    def check(path, size, *units):
        vocab = pl.Model(path, vocab_only=True).vocab
        for unit in units:
            text = unit * (size // len(unit))
            tokens = vocab.encode(text, add_special=False)
            if vocab.decode(vocab.encode(sample := unit * 9 + "\\nA", add_special=False)) == sample:
                assert vocab.decode(tokens) == text, (path, unit)
        print("done")

    with ThreadPoolExecutor(1) as pool:  # whose stack may be smaller than the main thread's
        for job in eval(sys.argv[1]):
            pool.submit(check, *job).result()
"""


def test_long_runs_on_every_vocabulary():
    jobs = [(str(path_of(name)), 32_768, "a", "1", " ", "\n") for name in NAMES]
    assert run_python(LONG_RUNS, jobs).count("done") == len(NAMES)


@pytest.mark.parametrize(("name", "unit"), [("deepseek-llm", "a"), ("llama-spm", "\n🦙")])
def test_a_megabyte_run(name, unit):
    assert run_python(LONG_RUNS, [(str(path_of(name)), 2**20, unit)], timeout=40) == "done\n"


def test_runs_that_only_some_pre_tokenizers_match():
    units = {"gpt-4o": ["Aa", "/\n", "!\x1c"], "bloom": ["a1"], "exaone-moe": ["a "]}
    jobs = [
        (str(tiny_model("llama", vocab="gpt-2", metadata={"tokenizer.ggml.pre": pre})), 60_000, *us)
        for pre, us in units.items()
    ]
    assert run_python(LONG_RUNS, jobs).count("done") == len(jobs)


def test_many_special_tokens_take_linear_time():
    script = """
        import sys, pyllama as pl
        vocab = pl.Model(sys.argv[1], vocab_only=True).vocab
        tokens = vocab.encode("</s>x" * 200_000, add_special=False, parse_special=True)
        print(tokens == vocab.encode("</s>x", add_special=False, parse_special=True) * 200_000)
    """
    assert run_python(script, path_of("llama-spm"), timeout=30) == "True\n"


@pytest.mark.parametrize("name", LOSSLESS)
def test_round_trips(name):
    vocab = load(name)
    for text in ["", "a", " a", "  a ", "\n", "ż🦙語", "a\0b", "<s></s>", "it 's , ok .", "\ufffd"]:
        for add_special in (True, False):
            assert vocab.decode(vocab.encode(text, add_special=add_special)) == text


def test_control_tokens_are_text_unless_asked_for(model):
    vocab = model.vocab
    assert vocab.control_tokens.isdisjoint(vocab.encode("<|im_end|>", add_special=False))
    (end,) = vocab.encode("<|im_end|>", add_special=False, parse_special=True)
    assert end in vocab.control_tokens & vocab.end_tokens
    assert (vocab.decode([end]), vocab.decode([end], special=True)) == ("", "<|im_end|>")
    assert (vocab.piece(end), vocab.piece(end, special=True)) == (b"", b"<|im_end|>")
    assert vocab.adds_bos and vocab.encode("") == [vocab.bos]


def test_part_of_a_character_is_bytes_as_a_piece_and_replaced_as_text(model):
    tokens = model.vocab.encode("🦙", add_special=False)
    assert b"".join(map(model.vocab.piece, tokens)) == " 🦙".encode()
    assert model.vocab.decode(tokens[:-1]) == "\ufffd"


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\ud800", "surrogate at index 1"), (b"a", "a str"), (None, "a str")],
)
def test_what_is_not_text_raises(model, text, message):
    with pytest.raises(pl.InvalidArgumentError, match=message):
        model.vocab.encode(text)


def test_a_text_over_the_limit_raises(model):
    with pytest.raises(pl.InvalidArgumentError, match=re.escape(f"{2**26:,}")):
        model.vocab.encode("ż" * (2**25 + 1))


@pytest.mark.parametrize("token", [-1, 32002, 2**31, 2**64, 1.0, True, "1", None])
def test_a_bad_id_raises_in_every_call(model, token):
    with exact_context(model) as context:
        batch = pl.Batch(context)
        for call in (model.vocab.decode, batch.add, lambda ids: model.vocab.piece(ids[1])):
            with pytest.raises(pl.InvalidArgumentError, match="0 to 32001"):
                call([5, token])
        assert len(batch) == 0


def test_ids_may_come_from_any_iterable(model):
    tokens = model.vocab.encode("a few words")
    for ids in (np.array(tokens), iter(tokens), tuple(tokens), tokens):
        assert model.vocab.decode(ids) == "a few words"
    assert tokens[0] == model.vocab.bos


def test_the_test_vocabulary_has_no_special_tokens():
    vocab = pl.Model(tiny_model("llama", vocab="test")).vocab
    assert (len(vocab), vocab.bos, vocab.eos, vocab.end_tokens) == (256, None, None, frozenset())
    assert len(vocab.encode("12345" * 3)) == 3
    assert vocab.decode([171]).encode() == vocab.piece(171) != b""


def test_a_model_with_no_tokenizer_takes_only_ids():
    with pl.Model(tiny_model("llama", vocab="none")) as model:
        vocab = model.vocab
        for call, argument in [(vocab.encode, "a" * 5000), (vocab.decode, [1]), (vocab.piece, 1)]:
            with pytest.raises(pl.UnsupportedError, match="no tokenizer"):
                call(argument)
        assert vocab.end_tokens == vocab.control_tokens == vocab.suppressed_tokens == frozenset()
        context = exact_context(model)
        feed(context, [0, 255])
        assert context.logits().shape == (256,)
        assert context.save().tokens == (0, 255)


def test_adding_a_token_that_the_file_does_not_name_raises():
    path = tiny_model("llama", vocab="test", metadata={"tokenizer.ggml.add_bos_token": True})
    with pytest.raises(pl.UnsupportedError, match="BOS"):
        pl.Model(path).vocab.encode("a")
