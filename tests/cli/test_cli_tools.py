"""The encoders' commands, `tokenize`, `inspect` and `bench`, against the library."""

import json
import math

import numpy as np
import pytest
from encoders.tiny_heads import bert_file, bert_head_file
from tiny_lora import tiny_lora
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.cli.encoding import work
from pyllama.core.context.context import Context
from pyllama.llm import bench as benchmarks

TEXTS = ["the cat sat", "a dog \x1b[2J ran", "rain"]
PIPED = "\ufeff" + "\r\n\r\n".join(TEXTS)


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(work, "_GROUP", 2)


def test_embed(cli):
    flags = ["embed", "-m", bert_file(), "--threads", 1]
    with pl.Embedder(bert_file(), threads=1) as embedder:
        unit, raw = embedder.embed(TEXTS), embedder.embed(TEXTS, normalize=False)
    records = cli(*flags, "--json", stdin=PIPED).records
    assert [(record["index"], record["text"]) for record in records] == list(enumerate(TEXTS))
    np.testing.assert_allclose([record["embedding"] for record in records], unit, atol=2e-3)
    rows = cli(*flags, "--no-normalize", *TEXTS).out.splitlines()
    np.testing.assert_allclose(np.loadtxt(rows), raw, atol=2e-2)


def test_a_text_that_is_too_long_is_named_by_its_line(cli):
    flags, stdin = ["embed", "-m", bert_file(), "--threads", 1], PIPED + "\n" + "rain " * 600
    outcome = cli(*flags, stdin=stdin)
    assert outcome.status == 1
    assert outcome.err.startswith("pyllama: line 6 is 602 tokens")
    assert outcome.err.endswith("pass --truncate\n")
    assert len(cli(*flags, "--truncate", "--json", stdin=stdin).records) == 4


def test_rerank(cli):
    path = bert_head_file()[0]
    with pl.Reranker(path, threads=1) as reranker:
        ranked = reranker.rank("cat", TEXTS)
    flags = ["rerank", "-m", path, "--threads", 1, "cat"]
    assert cli(*flags, "--json", stdin=PIPED).records == [
        {"index": index, "score": pytest.approx(score, abs=2e-2), "document": document}
        for index, score, document in ranked
    ]
    rows = [row.split("\t") for row in cli(*flags, *TEXTS, "--top", 2).out.splitlines()]
    assert [row[1] for row in rows] == [item.document.replace("\x1b", "") for item in ranked[:2]]


def test_classify(cli):
    path = bert_head_file(("go\x1bod", "ba\x1bd"))[0]
    with pl.Classifier(path, threads=1) as classifier:
        expected = classifier.classify(TEXTS)
    flags = ["classify", "-m", path, "--threads", 1]
    for record, wanted in zip(cli(*flags, "--json", stdin=PIPED).records, expected, strict=True):
        assert record["probabilities"] == pytest.approx(wanted, abs=1e-2)
        assert record["label"] == max(wanted, key=wanted.get)
    label, probability, text = cli(*flags, TEXTS[0]).out.split("\t")
    best, likelihood = next(iter(expected[0].items()))
    assert (label, text) == (best.replace("\x1b", ""), TEXTS[0] + "\n")
    assert float(probability) == pytest.approx(likelihood, abs=1e-2)


def test_tokenize(cli):
    """The ids are those of Llama 2's tokenizer."""
    flags = ["tokenize", "-m", tiny_model("llama")]
    assert cli(*flags, stdin="Hello world\r\n") == (0, "1 15043 3186\n", "")
    assert cli(*flags, "--count", "--no-add-special", "--special", "</s>").out == "1\n"
    assert cli(*flags, "--pieces", "\x1b").out == "1\t'<s>'\n29871\t' '\n30\t'\\x1b'\n"
    assert cli(*flags, "--json", "--pieces", "</s>").records == [
        {"count": 4, "tokens": [1, 1533, 29879, 29958], "pieces": ["<s>", " </", "s", ">"]}
    ]
    assert cli(*flags, "--decode", "[15043, 30, 3186]").out == "Hello world\n"
    assert "'one' is not a token id" in cli(*flags, "--decode", "one").refusal


def test_inspect(cli):
    metadata = {"general.name": "Evil\x1b[2J\nname", "odd\x9b.key": math.inf}
    path = tiny_model("llama", metadata=metadata)
    memory = pl.inspect(path, n_ctx=2048, n_seq=2, cache_type="f32").memory
    flags = ["inspect", path, "--n-ctx", 2048, "--n-seq", 2, "--cache-type", "f32"]
    record = json.loads(cli(*flags, "--json").out, parse_constant=pytest.fail)
    assert record["metadata"]["general.name"] == metadata["general.name"]
    names = ("weights", "cache", "compute", "total", "by_device")
    assert record["memory"] == {name: getattr(memory, name) for name in names}
    out = cli(*flags, "--metadata").out
    rows = [row.split() for row in out.splitlines()]
    assert ["Name", "Evil[2J", "name"] in rows
    assert ["odd.key", "inf"] in rows
    assert ["-", "cache", f"{memory.cache / 2**20:.1f}", "MiB"] in rows
    assert out.replace("\n", "").isprintable()


def test_inspect_counts_a_lora(cli):
    flags = ["inspect", tiny_model("llama", vocab="test"), "--json"]
    [plain], [tuned] = cli(*flags).records, cli(*flags, "--lora", f"{tiny_lora()}:0.5").records
    added = tuned["memory"]["total"] - plain["memory"]["total"]
    assert added == pl.inspect(tiny_lora()).weight_bytes > 0


def test_inspect_describes_a_file_that_cannot_be_loaded(cli):
    outcome = cli("inspect", tiny_projector("vision"), "--json")
    assert (outcome.records[0]["architecture"], outcome.records[0]["memory"]) == ("clip", None)
    assert "its memory is not known" in outcome.err


@pytest.fixture
def clock(monkeypatch):
    """Time in which the engine takes one second for a step, and one for each token in it."""
    now, decode = [0], Context.decode

    def timed(context, batch):
        now[0] += 1 + len(batch)
        decode(context, batch)

    monkeypatch.setattr(Context, "decode", timed)
    monkeypatch.setattr(benchmarks, "perf_counter", lambda: now[0])


def test_bench_times_the_steps_that_it_says(any_model, clock):
    sizes = {"prompt_tokens": 20, "generated_tokens": 3, "parallel": 2, "repeats": 2}
    result = benchmarks.bench(any_model, **sizes, threads=1, n_batch=32)
    assert (result.prompt_seconds, result.generation_seconds, result.total_tokens) == (42, 9, 46)
    assert (result.prompt_speed, result.generation_speed, result.speed) == (40 / 42, 6 / 9, 46 / 51)
    assert (result.n_batch, result.threads, result.threads_batch) == (32, 1, 1)
    assert not any_model.closed


def test_bench_command(cli, tiny, clock):
    assert cli("bench", *tiny, "-p", 0, "-n", 2).out.startswith("Generation  0.5 tokens/s")
    (record,) = cli("bench", *tiny, "-p", 4, "-n", 0, "--json").records
    assert (record["prompt_speed"], record["generation_speed"]) == (0.8, 0)
    assert "cannot both be 0" in cli("bench", *tiny, "-p", 0, "-n", 0).refusal
    assert "Embedder" in cli("bench", "-m", bert_file(), "-p", 4, "-n", 1).refusal
