"""What sentence-transformers keeps beside a checkpoint."""

import json

import pytest
from gguf import PoolingType
from sources.references.gguf_summary import metadata
from sources.references.tiny_checkpoints import random_weights, write_json, write_weights
from sources.references.tiny_families import write_family, write_modules

from pyllama.errors import ModelError
from pyllama.sources import resolve

MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
PROMPTS = "config_sentence_transformers.json"


@pytest.fixture
def encoder(tmp_path):
    folder = write_family(tmp_path / "encoder", "bert")
    write_modules(folder, MEAN, "Normalize")
    return folder


def our_keys(source):
    found = metadata(resolve(source)).items()
    return {key.removeprefix("pyllama."): v for key, v in found if key.startswith("pyllama.")}


@pytest.mark.parametrize(
    ("settings", "pooling"),
    [
        (MEAN, PoolingType.MEAN),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}, PoolingType.CLS),
        ({"pooling_mode": "lasttoken"}, PoolingType.LAST),
        ({"pooling_mode": ["cls"], "include_prompt": False}, PoolingType.CLS),
    ],
)
def test_pooling(encoder, settings, pooling):
    resolve(encoder)  # which must not be reused
    write_modules(encoder, settings)
    assert metadata(resolve(encoder))["bert.pooling_type"] == pooling


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"prompts": {"query": "q: ", "passage": "p: "}}, {"query": "q: ", "document": "p: "}),
        ({"prompts": {"query": "q: ", "document": ""}}, {"query": "q: "}),
        (
            {"prompts": {"x": "x: "}, "default_prompt_name": "x"},
            {"query": "x: ", "document": "x: ", "default": "x: "},
        ),
        ({"prompts": {}, "default_prompt_name": None}, {}),
    ],
)
def test_prompts(encoder, settings, expected):
    write_json(encoder / PROMPTS, settings)
    assert our_keys(encoder) == {f"prompt.{role}": text for role, text in expected.items()}


def test_the_limit_on_length_is_in_one_of_two_files(encoder):
    write_json(encoder / "tokenizer_config.json", {"model_max_length": 10**30})
    assert our_keys(encoder) == {}
    write_json(encoder / "tokenizer_config.json", {"model_max_length": 20})
    assert our_keys(encoder) == {"max_tokens": 20}
    write_json(encoder / "sentence_bert_config.json", {"max_seq_length": 16})
    assert our_keys(encoder) == {"max_tokens": 16}


def test_a_decoder_saved_for_its_embeddings(checkpoint):
    weights = random_weights(json.loads((checkpoint / "config.json").read_text()))
    write_weights(checkpoint, {name.removeprefix("model."): v for name, v in weights.items()})
    write_modules(checkpoint, {"pooling_mode_lasttoken": True})
    path = resolve(checkpoint)
    assert path.name.endswith("-F16.gguf")
    assert metadata(path)["llama.pooling_type"] == PoolingType.LAST


@pytest.mark.parametrize(
    ("pooling", "more", "message"),
    [
        (MEAN, ["Dense"], "the module Dense cannot be imported"),
        (MEAN, ["custom.Normalize"], "the module custom.Normalize"),
        ({"pooling_mode_max_tokens": True}, [], "max_tokens pooling"),
        (MEAN | {"pooling_mode_cls_token": True}, [], "mean and cls pooling"),
        (MEAN | {"include_prompt": False}, [], "leaves out the prompt"),
    ],
)
def test_a_step_that_the_engine_cannot_take_is_refused(encoder, pooling, more, message):
    write_json(encoder / PROMPTS, {"prompts": {"query": "q: "}})
    write_modules(encoder, pooling, *more)
    with pytest.raises(ModelError, match=message):
        resolve(encoder)


def test_lower_casing_that_the_tokenizer_does_not_do_is_refused(encoder):
    write_json(encoder / "sentence_bert_config.json", {"do_lower_case": True})
    resolve(encoder)
    write_json(encoder / "tokenizer_config.json", {"do_lower_case": False})
    with pytest.raises(ModelError, match="do_lower_case"):
        resolve(encoder)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"type": "Pooling"}, "does not hold a list"),
        ([{"type": "sentence_transformers.models.Pooling", "path": "9_Gone"}], "has no 9_Gone"),
        ([{"type": "sentence_transformers.models.Pooling", "path": "../encoder"}], "has no ../"),
    ],
)
def test_a_damaged_list_of_modules(encoder, modules, message):
    write_json(encoder / "modules.json", modules)
    with pytest.raises(ModelError, match=message):
        resolve(encoder)
