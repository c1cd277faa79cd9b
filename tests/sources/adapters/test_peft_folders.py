"""PEFT's files and GGUF adapters, with no torch. The reference is the LoRA merged in NumPy."""

import json
import shutil

import gguf
import numpy as np
import pytest
from sources.references.gguf_summary import metadata
from sources.references.tiny_checkpoints import (
    edit_json,
    random_weights,
    write_checkpoint,
    write_json,
    write_safetensors,
    write_weights,
)
from support import EXACT, run_python
from tiny.files import write
from tiny_models import tiny_model

import pyllama as pl
from pyllama.sources.importer import writer
from pyllama.sources.importer.plan import PlannedTensor

TOKENS = list(range(5, 400, 17))
PREFIX = "base_model.model."
QUERY = "model.layers.0.self_attn.q_proj"
TABLE = "model.embed_tokens"
GGUF_KEYS = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}


class Base:
    def __init__(self, folder, recipe="llama", **changes):
        self.folder = write_checkpoint(folder, recipe, **{"tie_word_embeddings": False} | changes)
        self.weights = random_weights(json.loads((folder / "config.json").read_text()))
        write_weights(folder, self.weights)
        self.source = f"{folder}:F32"
        self.modules = [n[:-7] for n in self.weights if n.endswith("_proj.weight")]

    def factors(self, modules=None, rank=lambda _: 4):
        """Their values fit BF16."""
        random, pairs = np.random.default_rng(0), {}
        for module in modules or self.modules:
            rows, columns = self.weights[f"{module}.weight"].shape[:: -1 if module == TABLE else 1]
            shapes = (rank(module), columns), (rows, rank(module))
            pairs[module] = [random.integers(-9, 10, s).astype("f4") / 64 for s in shapes]
        return pairs

    def merged(self, pairs, scale=lambda _: 2):
        folder, weights = self.folder.with_name("merged"), dict(self.weights)
        shutil.copytree(self.folder, folder)
        for module, (a, b) in pairs.items():
            delta = np.float32(scale(module)) * b @ a
            weights[f"{module}.weight"] = weights[f"{module}.weight"] + (
                delta.T if module == TABLE else delta
            )
        write_weights(folder, weights)
        return scores(f"{folder}:F32")


def save(folder, pairs, extra=(), dtype="F32", **config):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(
        folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
    )
    tensors = dict(extra)
    for module, pair in pairs.items():
        for side, factor in zip("AB", pair, strict=True):
            own = f"lora_embedding_{side}" if module == TABLE else f"lora_{side}.weight"
            tensors[f"{module}.{own}"] = factor
    named = {PREFIX + name: values for name, values in tensors.items()}
    write_safetensors(folder / "adapter_model.safetensors", named, dtype)
    return folder


def save_gguf(path, pairs, **keys):
    names = {"v_proj": "attn_v", "down_proj": "ffn_down"}
    tensors = {
        f"blk.{module.split('.')[2]}.{names[module.split('.')[-1]]}.weight.lora_{side}": factor
        for module, pair in pairs.items()
        for side, factor in zip("ab", pair, strict=True)
    }
    return write(path, GGUF_KEYS | {"adapter.lora.alpha": 8.0} | keys, tensors)


def scores(source, adapters=None):
    with pl.LLM(source, n_ctx=64, adapters=adapters, **EXACT) as llm:
        return np.array(llm.score(TOKENS[:1], [TOKENS[1:]])[0].token_logprobs)


def assert_equal_and_changed(source, adapter, expected):
    assert scores(source, adapter) == pytest.approx(expected, abs=1e-3)
    assert np.abs(scores(source) - expected).max() > 0.02


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path / "base")


@pytest.fixture
def model(base):
    with pl.Model(base.source) as model:
        yield model


@pytest.mark.parametrize(
    ("recipe", "changes", "dtype"),
    [
        ("llama", {"head_dim": 32}, "BF16"),
        ("mistral", {"sliding_window": 8}, "F16"),
        ("qwen2", {}, "F32"),
    ],
)
def test_each_module_gives_the_merged_model(tmp_path, recipe, changes, dtype):
    base = Base(tmp_path / "base", recipe, **changes)
    pairs = base.factors([*base.modules, TABLE, "lm_head"])
    lora = save(tmp_path / "lora", pairs, dtype=dtype)
    assert_equal_and_changed(base.source, lora, base.merged(pairs))


def test_ranks_and_alphas_by_pattern_with_rslora(base, tmp_path):
    def rank(module):
        return 9 if module == QUERY else 2 if module.endswith("q_proj") else 4

    def scale(module):
        return (3 if "1.mlp" in module else 8) / rank(module) ** 0.5

    pairs = base.factors(rank=rank)
    ranks = {"0.self_attn.q_proj": 9, "q_proj": 2, "proj": 7}  # the last is only half of a name
    config = {"use_rslora": True, "rank_pattern": ranks, "alpha_pattern": {r"1\.mlp\..*": 3}}
    lora = save(tmp_path / "lora", pairs, **config)
    assert_equal_and_changed(base.source, lora, base.merged(pairs, scale))


def test_a_joint_module_fits_a_file_that_has_its_parts(base, tmp_path):
    """As Phi's adapters do on the files that call it a Llama."""
    pairs, joint = {}, {}
    for name, parts in {"self_attn.qkv": "q k v", "mlp.gate_up": "gate up"}.items():
        block = f"model.layers.0.{name.split('.')[0]}"
        own = base.factors([f"{block}.{part}_proj" for part in parts.split()])
        shared = next(iter(own.values()))[0]
        pairs |= {module: (shared, b) for module, (_, b) in own.items()}
        joint[f"model.layers.0.{name}_proj"] = shared, np.vstack([b for _, b in own.values()])
    assert_equal_and_changed(base.source, save(tmp_path / "lora", joint), base.merged(pairs))


def test_separate_factors_fit_a_file_that_joins_their_tensors(base, tmp_path):
    imported = pl.sources.resolve(base.source)
    tensors = {each.name: np.array(each.data) for each in gguf.GGUFReader(imported).tensors}
    for n in range(2):
        parts = [tensors.pop(f"blk.{n}.attn_{part}.weight") for part in "qkv"]
        tensors[f"blk.{n}.attn_qkv.weight"] = np.vstack(parts)
    planned = [PlannedTensor(name, values.shape, values.copy) for name, values in tensors.items()]
    keys = {k: v for k, v in metadata(imported).items() if k.startswith(("tokenizer.", "llama."))}
    joined = tmp_path / "joined.gguf"
    writer.write(joined, keys | {"general.architecture": "llama"}, planned, "F32", lambda _: None)

    pairs = base.factors([m for m in base.modules if "k_proj" not in m])
    assert_equal_and_changed(joined, save(tmp_path / "lora", pairs), base.merged(pairs))
    pairs = base.factors([m for m in base.modules if m.endswith(("v_proj", "down_proj"))])
    file = save_gguf(tmp_path / "lora.gguf", pairs)
    assert_equal_and_changed(joined, file, scores(imported, file))
    wide = save_gguf(tmp_path / "wide.gguf", {"0.0.0.v_proj": base.factors()[QUERY]})
    with pytest.raises(pl.ModelError, match=r"attn_v.weight have other shapes"):
        scores(joined, wide)


@pytest.mark.parametrize("kind", ["F32", "Q8_0", "Q4_0"])
def test_embeddings_that_were_saved_whole_must_be_the_models(base, tmp_path, kind):
    pairs, table = base.factors([TABLE]), base.weights[f"{TABLE}.weight"]
    new_token = table.copy()
    new_token[600] = table.mean(axis=0)
    name = f"{TABLE}.base_layer.weight"
    with pl.Model(f"{base.folder}:{kind}") as model:
        same = pl.Adapter(model, save(tmp_path / "same", pairs, {name: table}, "BF16"))
        assert same.weight_bytes == 4 * sum(factor.size for factor in pairs[TABLE])
        for saved, words in [(new_token, "token 600"), (table[:-1], "tokens were added")]:
            with pytest.raises(pl.UnsupportedError, match=f"{name}.*{words}"):
                pl.Adapter(model, save(tmp_path / "other", pairs, {name: saved}))


def test_settings_that_cannot_be_honoured_are_named(base, model, tmp_path):
    for key, value in {
        "peft_type": "IA3",
        "use_dora": True,
        "modules_to_save": ["lm_head"],
        "lora_bias": True,
        "init_lora_weights": "pissa_niter_4",
        "layer_replication": [[0, 2], [1, 2]],
        "alora_invocation_tokens": [5],
        "use_qalora": True,
        "use_next_years_variant": {"groups": 2},
    }.items():
        with pytest.raises(pl.UnsupportedError, match=f"{key}=.* is not supported"):
            pl.Adapter(model, save(tmp_path / "lora", base.factors(), **{key: value}))


def test_tensors_that_cannot_be_honoured_are_named(base, model, tmp_path):
    pairs, row = base.factors([QUERY]), np.ones(64, "f4")
    for name in (f"{QUERY}.base_layer.bias", f"{QUERY}.lora_magnitude_vector", "model.norm.weight"):
        with pytest.raises(pl.UnsupportedError, match=name):
            pl.Adapter(model, save(tmp_path / "lora", pairs, {name: row}))
    for name in (
        "model.vision_tower.layers.0.self_attn.q_proj",
        "model.per_layer_model_projection",
    ):
        with pytest.raises(pl.UnsupportedError, match=name):
            pl.Adapter(model, save(tmp_path / "lora", pairs | {name: pairs[QUERY]}))
    tied = Base(tmp_path / "tied", tie_word_embeddings=True)
    with pytest.raises(pl.UnsupportedError, match=f"{TABLE}, and this model has one tensor"):
        scores(tied.source, save(tmp_path / "lora", tied.factors([TABLE])))
    with pytest.raises(pl.UnsupportedError, match="ensure_weight_tying"):
        pl.Adapter(model, save(tmp_path / "lora", base.factors([TABLE]), ensure_weight_tying=True))


def test_what_changes_nothing_is_accepted(base, tmp_path):
    pairs = base.factors()
    a, b = pairs[QUERY]
    saved = {name.replace("model.", "model.language_model."): pair for name, pair in pairs.items()}
    saved["model.visual.qkv"] = saved["model.layers.7.self_attn.k_proj"] = a, 0 * b
    idle = {"bias": "all", "use_dora": False, "modules_to_save": [], "use_next_years_variant": None}
    idle |= {"unsloth_training_method": "qlora", "auto_mapping": {"unsloth_fixed": True}}
    lora = save(tmp_path / "lora", saved, lora_dropout=0.1, ensure_weight_tying=True, **idle)
    config = lora / "adapter_config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b", ", b",\r\n"))
    assert_equal_and_changed(base.source, lora, base.merged(pairs))


def test_damage_and_misfits_are_named(base, model, tmp_path):
    pairs = base.factors([QUERY])
    a, b = pairs[QUERY]
    for saved, config, words in [
        ({QUERY: (a[:, :32], b)}, {"base_model_name_or_path": "org/big"}, "q_proj.*on org/big"),
        ({QUERY.replace("0", "2"): (a, b)}, {}, "no place for model.layers.2"),
        ({QUERY: (a, b * np.nan)}, {}, "q_proj.lora_B is damaged"),
        ({}, {"extra": {f"{QUERY}.lora_A.weight": a}}, "has no lora_B"),
        ({}, {}, "no LoRA weights"),
        (pairs, {"dtype": "I8"}, "is I8"),
        (pairs, {"r": 8}, "a rank of 8"),
        (pairs, {"lora_alpha": "16"}, "lora_alpha should be a finite number"),
        (pairs, {"peft_type": None}, "peft_type is missing"),
        (pairs, {"rank_pattern": {"(": 4}}, "no regular expression"),
        (pairs, {"rank_pattern": {"(a{2000}){2000}": 4}}, "repeats too often"),
        (pairs, {"rank_pattern": {r"(.*)(.|.|..)*\3\4[#@]": 4}}, "takes too long"),
    ]:
        with pytest.raises(pl.ModelError, match=words):
            pl.Adapter(model, save(tmp_path / "lora", saved, **config))
    weights = save(tmp_path / "run" / "checkpoint-5", pairs) / "adapter_model.safetensors"
    with pytest.raises(pl.ModelError, match="one of its folders: checkpoint-5"):
        pl.Adapter(model, tmp_path / "run")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(pl.ModelError, match="truncated"):
        pl.Adapter(model, weights.parent)
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(pl.ModelError, match="pickle"):
        pl.Adapter(model, weights.parent)


def test_an_architecture_that_was_not_compared_is_refused(base, tmp_path):
    with pl.Model(tiny_model("mamba")) as model, pytest.raises(pl.UnsupportedError, match="mamba"):
        pl.Adapter(model, save(tmp_path / "lora", base.factors()))


def test_a_digest_follows_the_arithmetic(base, model, tmp_path):
    first = pl.Adapter(model, path=save(tmp_path / "first", base.factors()))
    assert (first.name, first.path) == ("first", tmp_path / "first")
    moved = save(tmp_path / "moved", base.factors(), lora_dropout=0.5)
    assert pl.Adapter(model, moved).digest == first.digest
    edit_json(moved / "adapter_config.json", lora_alpha=9)
    fewer = save(tmp_path / "fewer", base.factors([QUERY]))
    assert len({first.digest, *(pl.Adapter(model, each).digest for each in (moved, fewer))}) == 3


def test_a_repository_gives_only_the_adapters_files(base, model, hub, tmp_path):
    pairs = base.factors()
    lora = save(tmp_path / "lora", pairs)
    files = {path.name: path.read_bytes() for path in lora.iterdir()}
    hub.publish("org/tuned", files | {"merged-Q4_K_M.gguf": b"x", "optimizer.pt": b"x"})
    hub.publish("org/runs", {f"last/{name}": data for name, data in files.items()})
    seen, expected = [], base.merged(pairs)
    assert pl.Adapter(model, "org/tuned", progress=seen.append).name == "tuned"
    assert (sorted(hub.downloads), seen[-1]) == (sorted(files), 1)
    assert_equal_and_changed(base.source, "org/runs/last", expected)

    hub.publish("org/dora", save(lora, pairs, use_dora=True))
    hub.downloads.clear()
    with pytest.raises(pl.UnsupportedError, match="org/dora"):
        pl.Adapter(model, "org/dora")
    assert hub.downloads == ["adapter_config.json"]
    hub.failure = 503
    assert_equal_and_changed(base.source, {"org/tuned": 1.0}, expected)


def test_a_gguf_adapter_on_the_hub(base, model, hub, tmp_path):
    pairs = base.factors([m for m in base.modules if m.endswith("v_proj")])
    data = save_gguf(tmp_path / "lora.gguf", pairs).read_bytes()
    hub.publish("org/gguf", {"x-LoRA-F16.gguf": data, "x-LoRA-F32.gguf": data, "x-Q4_0.gguf": b"x"})
    hub.publish("org/two", {"legal-lora-F16.gguf": data, "medical-lora-Q8_0.gguf": data})
    assert_equal_and_changed(base.source, "org/gguf", base.merged(pairs))
    for source in ("org/gguf:F32", "org/gguf/x-LoRA-F32.gguf"):
        assert pl.Adapter(model, source).name == "x-LoRA-F32.gguf"
    assert hub.downloads[0] == "x-LoRA-F16.gguf"
    with pytest.raises(pl.ModelError, match="Name one of its files"):
        pl.Adapter(model, "org/two")


def test_the_command_takes_a_repository_and_needs_no_torch(base, hub, tmp_path):
    hub.publish("org/tuned", save(tmp_path / "lora", base.factors()))
    script = """
        import io, sys
        sys.stderr = io.StringIO()  # it says that the answer was cut off
        sys.modules.update(torch=None, peft=None, safetensors=None)
        from pyllama.cli import commands
        commands(sys.argv[1:])
    """
    flags = [
        "--model",
        base.source,
        "--complete",
        "--temperature=0",
        "-n8",
        "--threads=1",
        "--json",
    ]
    printed = run_python(script, "run", *flags, "--lora", "org/tuned:1.5", "The", input="")
    with pl.LLM(base.source, threads=1) as llm:
        tuned, plain = (
            llm.complete("The", temperature=0, max_tokens=8, adapters=each).text
            for each in ({pl.Adapter(llm.model, "org/tuned"): 1.5}, [])
        )
    assert json.loads(printed)["text"] == tuned != plain


def test_inspect_counts_what_the_engine_then_holds(base, model, hub, tmp_path):
    def weights(adapters):
        return pl.inspect(base.source, adapters=adapters, n_ctx=64).memory.weights

    pairs, plain = base.factors(), weights(None)
    hub.publish("org/tuned", save(tmp_path / "lora", pairs, dtype="BF16"))
    some = {module: pair for module, pair in pairs.items() if module.endswith("v_proj")}
    file = save_gguf(tmp_path / "lora.gguf", some)
    sizes = [sum(a.nbytes + b.nbytes for a, b in each.values()) for each in (pairs, some)]
    opened = pl.Adapter(model, "org/tuned")
    assert weights("org/tuned") - plain == weights(opened) - plain == sizes[0]
    assert weights({"org/tuned": 0.5, file: 1}) - plain == sum(sizes)
    with pytest.raises(pl.InvalidArgumentError, match="adapters"):
        weights([file, 5])
    with pytest.raises(pl.UnsupportedError, match="use_dora"):
        weights(save(tmp_path / "dora", pairs, use_dora=True))


def test_an_llm_reports_its_adapters_download(model, base, hub, tmp_path):
    hub.publish("org/tuned", save(tmp_path / "lora", base.factors()))
    seen = []
    pl.LLM(model, n_ctx=64, adapters="org/tuned", progress=seen.append).close()
    assert seen[-1:] == [1]
