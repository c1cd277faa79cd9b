from pathlib import Path

import pytest
from sources.references.gguf_summary import metadata
from sources.references.tiny_checkpoints import (
    CORPUS,
    SPLIT,
    TEMPLATE,
    TOKENIZERS,
    added,
    byte_level,
    edit_json,
    numbered,
    sentencepiece,
    write_checkpoint,
    write_json,
)

from pyllama.core.model.model import ModelFile
from pyllama.errors import ModelError
from pyllama.sources import resolve

VOCABULARIES = Path(__file__).parents[3] / "vendor" / "llama.cpp" / "upstream" / "models"


def imported_with(checkpoint, spec, config):
    write_json(checkpoint / "tokenizer.json", spec)
    write_json(checkpoint / "tokenizer_config.json", config)
    return resolve(checkpoint)


def test_the_probe_finds_a_splitter_that_the_description_hides(checkpoint):
    same_as_llama3 = SPLIT.replace("DIGITS", r"\p{N}\p{N}?\p{N}?")
    telling = CORPUS + "2024 doesn't" * 9  # splitters differ on numbers and contractions
    tokenizer = byte_level(same_as_llama3, is_llama3=True, corpus=telling)
    path = imported_with(checkpoint, *tokenizer)
    assert metadata(path)["tokenizer.ggml.pre"] == "llama-bpe"


def test_a_splitter_that_the_engine_lacks_is_refused(checkpoint, models):
    with pytest.raises(ModelError, match="the engine cannot reproduce this tokenizer"):
        imported_with(checkpoint, *byte_level(r"\S{1,2}|\s"))
    assert not list(models.glob("*.gguf"))


def test_a_normalizer_that_the_engine_lacks_is_refused(checkpoint):
    spec, config = sentencepiece()
    spec["normalizer"]["normalizers"].append({"type": "Lowercase"})
    with pytest.raises(ModelError, match="the engine cannot reproduce this tokenizer"):
        imported_with(checkpoint, spec, config)


@pytest.mark.parametrize(("scheme", "prefix"), [("first", True), ("never", False)])
def test_a_leading_space_follows_the_tokenizer(checkpoint, scheme, prefix):
    spec, config = sentencepiece()
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    path = imported_with(
        checkpoint, spec | {"normalizer": None, "pre_tokenizer": metaspace}, config
    )
    assert metadata(path)["tokenizer.ggml.add_space_prefix"] is prefix


def test_settings_left_by_training_do_not_cut_the_probe(checkpoint):
    spec, config = TOKENIZERS["qwen"]()
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    assert imported_with(checkpoint, spec | {"truncation": cut}, config).exists()


def test_llama2_tokenizes_as_upstream_expects_from_merges_alone(tmp_path):
    source = VOCABULARIES / "ggml-vocab-llama-spm.gguf"
    original = metadata(source)
    ids, scores = numbered(original["tokenizer.ggml.tokens"]), original["tokenizer.ggml.scores"]
    by_score = sorted(ids, key=lambda token: -scores[ids[token]])
    splits = ((token[:n], token[n:]) for token in by_score for n in range(1, len(token)))
    merges = [pair for pair in splits if pair[0] in ids and pair[1] in ids]
    folder = write_checkpoint(tmp_path / "tiny", vocab_size=len(ids))
    path = imported_with(folder, *sentencepiece(ids, merges))

    texts = Path(f"{source}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [line.split() for line in Path(f"{source}.out").read_text().splitlines()]
    with ModelFile(path, vocab_only=True) as file:
        tokens = [file.vocab.encode(text, add_special=False, parse_special=False) for text in texts]
    assert tokens == [[int(token) for token in line] for line in expected]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda spec: spec["model"].update(type="WordLevel"),
            "WordLevel tokenizer, and not one of",
        ),
        (lambda spec: spec["model"].pop("vocab"), "cannot use it"),
        (lambda spec: spec["added_tokens"].append(added(639, "a", False)), "'a' has 2 ids"),
    ],
)
def test_unusable_tokenizers(checkpoint, damage, message):
    spec, config = TOKENIZERS["llama3"]()
    damage(spec)
    with pytest.raises(ModelError, match=message):
        imported_with(checkpoint, spec, config)


@pytest.mark.parametrize("stated", [True, False])
def test_without_a_post_processor_the_config_decides_on_bos(checkpoint, stated):
    spec, config = TOKENIZERS["llama3"]()
    config["add_bos_token"] = stated
    path = imported_with(checkpoint, spec | {"post_processor": None}, config)
    assert metadata(path)["tokenizer.ggml.add_bos_token"] is stated


def templates(checkpoint):
    found = metadata(resolve(checkpoint)).items()
    return {key.removeprefix("tokenizer.chat_"): v for key, v in found if ".chat_" in key}


def test_where_chat_templates_come_from(checkpoint):
    assert templates(checkpoint) == {"template": TEMPLATE}

    edit_json(checkpoint / "tokenizer_config.json", chat_template=None)
    assert templates(checkpoint) == {}

    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=named)
    expected = {"template": "a", "templates": ["tool_use"], "template.tool_use": "b"}
    assert templates(checkpoint) == expected

    (checkpoint / "chat_template.jinja").write_bytes("\ufeffż\r\nc".encode())
    assert templates(checkpoint) == {"template": "ż\nc"}

    (checkpoint / "additional_chat_templates").mkdir()
    (checkpoint / "additional_chat_templates" / "tool_use.jinja").write_text("d")
    assert templates(checkpoint) == expected | {"template": "ż\nc", "template.tool_use": "d"}
