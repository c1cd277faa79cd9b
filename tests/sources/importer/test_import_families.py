"""Encoders, T5, GPT-2 and Granite, against llama.cpp's converter and against transformers."""

import gguf
import numpy as np
import pytest
from sources.references.gguf_summary import PUBLISHED, TINY_KINDS, metadata, summarize
from sources.references.tiny_checkpoints import YARN, edit_json, write_json, write_weights
from sources.references.tiny_families import (
    DECODER_TOKENS,
    LABELS,
    RECIPES,
    TOKENS,
    recorded,
    weights_of,
    wordpiece,
    write_family,
)
from support import EXACT

import pyllama as pl
from pyllama.sources import resolve

RECORDED = recorded()
HEAD = {"cls.weight", "cls.bias", "cls.output.weight", "cls.output.bias"}
KEYS_ON_PURPOSE = {
    "t5.attention.layer_norm_epsilon",  # the engine reads only the RMS one
    "tokenizer.ggml.pre",  # which only BPE uses
}


def assert_matches_upstream(path, name, kind, keys_apart=()):
    keys, tensors = summarize(path)
    apart = HEAD | ({"dec.output_norm.weight"} if name == "t5" else set())
    expected = {tensor: v for tensor, v in RECORDED[name][kind].items() if tensor not in apart}
    assert {tensor: v for tensor, v in tensors.items() if tensor not in apart} == expected
    wanted = RECORDED[name]["metadata"].keys() - KEYS_ON_PURPOSE - set(keys_apart)
    assert {k: keys.get(k) for k in wanted} == {k: RECORDED[name]["metadata"][k] for k in wanted}


@pytest.mark.parametrize("kind", TINY_KINDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_tiny_checkpoints_match_upstream(tmp_path, recipe, kind):
    path = resolve(f"{write_family(tmp_path / 'tiny', recipe)}:{kind}")
    assert_matches_upstream(path, recipe, kind)


@pytest.mark.parametrize(("name", "kind"), PUBLISHED.items())
def test_published_checkpoints_match_upstream(name, kind):
    # Upstream leaves T5's hundred <extra_id_N> tokens out.
    tables = [f"tokenizer.ggml.{table}" for table in ("tokens", "scores", "token_type")]
    assert_matches_upstream(resolve(f"{name}:{kind}"), name, kind, tables if "t5" in name else ())


def run(context, tokens, step="decode"):
    batch = pl.Batch(context)
    batch.add(tokens, output="all")
    getattr(context, step)(batch)


def head_of(path):
    return {t.name: t.data for t in gguf.GGUFReader(path).tensors if t.name in HEAD}


def output_of(path):
    with pl.Model(path) as model:
        pooling = {"pooling": "none"} if model.architecture == "bert" else {}
        context = pl.Context(model, n_ctx=32, **pooling, **EXACT)
        if model.architecture == "t5":
            run(context, TOKENS, "encode")
        run(context, DECODER_TOKENS if model.architecture == "t5" else TOKENS)
        if not pooling:
            return context.logits(-1)
        if not (head := head_of(path)):
            return context.embeddings(-1)
        activations = {"tanh": np.tanh, "relu": lambda values: np.maximum(values, 0)}
        activation = activations[model.metadata["pyllama.head.activation"]]
        hidden = activation(head["cls.weight"] @ context.embeddings(0) + head["cls.bias"])
        return head["cls.output.weight"] @ hidden + head["cls.output.bias"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_outputs_match_transformers(tmp_path, recipe):
    path = resolve(f"{write_family(tmp_path / 'tiny', recipe)}:F32")
    assert output_of(path)[:8] == pytest.approx(RECORDED[recipe]["output"], abs=0.02)


@pytest.mark.parametrize("recipe", RECIPES)
def test_encoders_default_to_f16_and_only_classifiers_have_a_head(tmp_path, recipe):
    path = resolve(write_family(tmp_path / "tiny", recipe))
    keys, is_classifier = metadata(path), recipe.endswith("-head")
    assert path.name.endswith("-F16.gguf" if "bert" in recipe else "-Q8_0.gguf")
    assert ("pyllama.head.activation" in keys) == is_classifier
    assert keys.get("bert.pooling_type") == (gguf.PoolingType.RANK if is_classifier else None)
    assert keys.get("bert.classifier.output_labels") == (LABELS if is_classifier else None)
    assert head_of(path).keys() == (HEAD if is_classifier else set())


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_head_stays_f32(tmp_path, kind):
    head = head_of(resolve(f"{write_family(tmp_path / 'tiny', 'bert-head')}:{kind}"))
    assert {values.dtype for values in head.values()} == {np.dtype("float32")}


@pytest.mark.parametrize("kind", ["BF16", "Q4_0"])
def test_a_router_stays_f32(tmp_path, kind):
    _, tensors = summarize(resolve(f"{write_family(tmp_path / 'tiny', 'granite-moe')}:{kind}"))
    router = "blk.1.ffn_gate_inp.weight"
    assert tensors[router] == RECORDED["granite-moe"]["F16"][router]
    assert tensors["blk.1.ffn_up_exps.weight"].startswith(kind)


def test_granites_factors_are_one_unless_stated(tmp_path):
    keys = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    absent = write_family(tmp_path / "absent", "granite", **dict.fromkeys(keys))
    stated = write_family(tmp_path / "stated", "granite", **dict.fromkeys(keys, 1))
    assert summarize(resolve(absent)) == summarize(resolve(stated))


def test_labels_that_were_not_saved_get_the_usual_names(tmp_path):
    folder = write_family(tmp_path / "tiny", "bert-head", id2label=None, num_labels=11)
    assert metadata(resolve(folder))["bert.classifier.output_labels"][10] == "LABEL_10"


@pytest.mark.parametrize(
    ("recipe", "rename", "extra"),
    [
        (
            "bert",
            lambda n: "bert." + n.replace("Norm.weight", "Norm.gamma"),
            "cls.predictions.bias",
        ),
        ("gpt2", lambda n: n.removeprefix("transformer."), "h.0.attn.bias"),
        ("t5", lambda n: n.replace("shared", "decoder.embed_tokens"), None),
    ],
)
def test_other_spellings_of_the_same_weights(tmp_path, recipe, rename, extra):
    folder = write_family(tmp_path / "tiny", recipe)
    before = resolve(folder).read_bytes()
    weights = {rename(name): values for name, values in weights_of(recipe).items()}
    write_weights(folder, weights | ({extra: np.ones(4, np.float32)} if extra else {}))
    assert resolve(folder).read_bytes() == before


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("bert", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"num_attention_heads": 5}, "heads do not fit"),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, "lacks .* classifier"),
        ("bert-head", {"id2label": {"0": "a", "2": "b"}}, "id2label: 1 is missing"),
        ("bert-head", {"id2label": {"0": "a"}}, r"implies \(1, 64\)"),
        ("distilbert", {"activation": "relu"}, "activation is relu"),
        ("xlm-roberta-head", {"pad_token_id": 33}, "pad_token_id"),
        ("t5", {"feed_forward_proj": "gated-silu"}, "gated-silu"),
        ("t5", {"relative_attention_max_distance": 64}, "max_distance is 64"),
        ("t5", {"num_decoder_layers": 3}, "more layers than its encoder"),
        ("t5", {"decoder_start_token_id": 640}, "out of range"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ("granite", {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier is out of range"),
        ("granite", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("granite-moe", {"rope_scaling": {"type": "longrope"}}, "longrope"),
        ("granite-moe", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6"),
        ("granite-moe", {"num_local_experts": 1025}, "num_local_experts is 1025"),
        ("granite-moe", {"intermediate_size": 192}, r"input_linear.* implies \(5, 384, 64\)"),
    ],
)
def test_what_the_engine_would_get_wrong_is_refused(tmp_path, recipe, changes, message):
    with pytest.raises(pl.ModelError, match=message):
        resolve(write_family(tmp_path / "tiny", recipe, **changes))


def encode(folder, text):
    with pl.Model(folder) as model:
        return model.vocab.encode(text, add_special=True, parse_special=False)


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    ("lower", "pieces"), [(True, ["the", "dog"]), (False, ["T", "##h", "##e", "[UNK]"])]
)
def test_wordpiece_follows_the_config_on_capitals(tmp_path, is_listed, lower, pieces):
    folder, ids = write_family(tmp_path / "tiny", "bert"), wordpiece()["model"]["vocab"]
    write_json(folder / "tokenizer_config.json", {"do_lower_case": lower})
    if is_listed:
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.txt").write_text("\n".join(ids) + "\n")
    assert encode(folder, "The dóg") == [ids[piece] for piece in ("[CLS]", *pieces, "[SEP]")]


def test_a_bare_list_does_not_stand_for_another_class_of_tokenizer(tmp_path):
    folder = write_family(tmp_path / "tiny", "bert")
    (folder / "tokenizer.json").rename(folder / "vocab.txt")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(pl.ModelError, match=r"no tokenizer\.json"):
        resolve(folder)


@pytest.mark.parametrize("recipe", ["bert", "t5"])
def test_the_probe_holds_every_algorithm(tmp_path, recipe):
    folder = write_family(tmp_path / "tiny", recipe)
    swap = {"type": "Replace", "pattern": {"String": "q"}, "content": "k"}
    edit_json(folder / "tokenizer.json", normalizer=swap)
    with pytest.raises(pl.ModelError, match="cannot reproduce this tokenizer"):
        resolve(folder)


@pytest.mark.parametrize(
    ("recipe", "first", "last", "doubles"),
    [("bert", 2, 3, False), ("xlm-roberta-head", 0, 2, True)],
)
def test_the_frame_of_a_text_and_of_a_pair(tmp_path, recipe, first, last, doubles):
    folder = write_family(tmp_path / "tiny", recipe)
    keys = metadata(resolve(folder))
    assert encode(folder, "") == [first, last]
    assert keys["tokenizer.ggml.seperator_token_id"] == last
    assert keys["tokenizer.ggml.add_sep_token"] is doubles
