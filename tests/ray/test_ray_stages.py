"""An actor takes seconds to start, so a few runs use the cluster, and the rest call one in place."""

import gc
import ipaddress
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from chat.formats import says
from hypothesis import given, settings
from hypothesis import strategies as st
from local_cluster import local_cluster
from support import EXACT, TOLERANCE, UPSTREAM
from tiny_lora import tiny_lora
from tiny_models import tiny_model

import pyllama as pl

ray = pytest.importorskip("ray", reason="install [ray]")

import pyarrow as pa  # noqa: E402
import pyarrow.parquet  # noqa: E402

import pyllama.ray as plr  # noqa: E402

pytestmark = pytest.mark.filterwarnings(r"ignore:::ray\b", "ignore::ResourceWarning")

SETTINGS = {"n_ctx": 64, **EXACT}
GREEDY = {"max_tokens": 3, "temperature": 0}
TOO_LONG = "word " * 100


def bert():
    metadata = {"tokenizer.ggml.token_type_count": 2}
    return tiny_model("bert", vocab="bert-bge", template=None, n_ctx_train=512, metadata=metadata)


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(cpus=2):
        yield


@pytest.fixture(scope="module")
def rows(cluster):
    return ray.data.from_arrow(pa.table({"prompt": ["Hello"], "a_error": [None], "text": [""]}))


@pytest.fixture(scope="module")
def embedder():
    with pl.Embedder(bert(), **SETTINGS) as embedder:
        yield embedder


# On the cluster


def spy(log, die_after):
    """A sampler's function that logs each request, and kills the first actor in the middle of one."""

    def watch(logits, history):
        if len(history) != 1:
            return
        if not log.exists():
            log.touch()
            # Hold the first request until a second batch has come in.
            [llm] = [item for item in gc.get_objects() if type(item) is pl.LLM]
            deadline = time.monotonic() + 60
            while (status := llm.status()).running + status.queued <= 4:
                assert time.monotonic() < deadline, "only one batch was ever in flight"
                time.sleep(0.01)
        with log.open("a") as file:
            print(os.getpid(), file=file)
        if len(log.read_text().split()) == die_after:
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    return watch


def test_no_row_is_lost_or_doubled_when_an_actor_is_killed(cluster, llm, tmp_path):
    prompts = [f"Question {number}" for number in range(60)]
    prompts[40:44] = [None] * 4  # a whole batch of errors, among batches with none
    prompts[50] = TOO_LONG
    rows = pa.table({"id": range(60), "prompt": prompts})
    log = tmp_path / "requests"

    replies = plr.chat(
        ray.data.from_arrow([rows[:50], rows[:0], rows[50:]]),
        tiny_model("llama"),
        num_cpus=2,  # every one that the cluster has
        batch_size=4,
        settings=SETTINGS,
        sampler=spy(log, die_after=22),
        **GREEDY,
    )
    batches = list(replies.iter_batches(batch_size=None, batch_format="pyarrow"))

    actors = log.read_text().split()
    assert len(set(actors)) == 2 and actors.count(actors[0]) == 22
    assert len(actors) < 55 + 22  # batches that were delivered did not run again
    table = pa.concat_tables(batches).sort_by("id")  # which takes only equal schemas
    assert table["id"].to_pylist() == list(range(60))
    errors = {i: e.partition(":")[0] for i, e in enumerate(table["reply_error"].to_pylist()) if e}
    assert errors == dict.fromkeys(range(40, 44), "InvalidArgumentError") | {50: "ContextFullError"}
    assert table["reply"].to_pylist() == [
        None if index in errors else llm.chat(prompt, **GREEDY).text
        for index, prompt in enumerate(prompts)
    ]


@pytest.mark.slow
def test_embeddings_go_from_parquet_to_parquet(cluster, embedder, tmp_path):
    texts = ["a harbour", "", None, None, "the tide", TOO_LONG, "gulls"]
    pa.parquet.write_table(pa.table({"id": range(7), "text": texts}), tmp_path / "in.parquet")
    rows = ray.data.from_arrow(pa.parquet.read_table(tmp_path / "in.parquet"))

    plr.embed(rows, bert(), batch_size=2, settings=SETTINGS).write_parquet(tmp_path / "out")

    table = pa.parquet.read_table(tmp_path / "out").sort_by("id")
    assert table["embedding"].type == pa.list_(pa.float32())
    assert len(table) == len(texts)
    for row in table.to_pylist():
        if row["text"] in (None, TOO_LONG):
            assert row["embedding"] is None and row["embedding_error"]
        else:
            assert row["embedding_error"] is None
            assert np.allclose(row["embedding"], embedder.embed(row["text"]), atol=TOLERANCE)


@pytest.mark.slow
def test_a_missing_model_fails_the_run(rows, tmp_path):
    with pytest.raises(ray.exceptions.RayError, match=r"ModelError: .*absent\.gguf"):
        plr.complete(rows, tmp_path / "absent.gguf").take_all()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_row_that_always_kills_its_actor_fails_the_run(cluster, tmp_path):
    def die(logits, history):
        (tmp_path / str(os.getpid())).touch()
        os._exit(1)

    rows = ray.data.from_arrow(pa.table({"prompt": ["Poison"]}))
    cause = r"EngineError: the actor died 4 times while working on \['Poison'\]"
    with pytest.raises(ray.exceptions.RayTaskError, match=cause):
        plr.complete(rows, tiny_model("llama"), settings=SETTINGS, sampler=die).take_all()
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.slow
def test_two_actors_share_one_block(cluster, tmp_path):
    def meet(logits, history):
        (tmp_path / str(os.getpid())).touch()
        deadline = time.monotonic() + 120
        while len(list(tmp_path.iterdir())) < 2:
            assert time.monotonic() < deadline, "the other actor got no rows"
            time.sleep(0.01)

    rows = ray.data.from_arrow(pa.table({"prompt": [f"Row {number}" for number in range(40)]}))
    options = {"actors": 2, "batch_size": 2, "settings": SETTINGS, "sampler": meet, **GREEDY}
    results = plr.complete(rows, tiny_model("llama"), **options).take_all()
    assert [row["reply_error"] for row in results] == [None] * 40


def test_the_cluster_stays_on_loopback(cluster):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    owners = {process.pid for process in processes}
    sockets = [each for each in psutil.net_connections("tcp") if each.pid in owners]
    hosts = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
    assert "dashboard" not in ray._private.worker._global_node.all_processes


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_token": 1}, TypeError, "did you mean 'max_tokens'"),
        ({"temperature": -1}, pl.InvalidArgumentError, "temperature"),
        ({"actors": 0}, pl.InvalidArgumentError, "actors"),
        ({"num_cpus": 0.5}, pl.InvalidArgumentError, "num_cpus"),
        ({"settings": 4}, pl.InvalidArgumentError, "settings must be a dict"),
        ({"column": "Prompt"}, pl.InvalidArgumentError, r"no column 'Prompt'.*'prompt', 'a_error'"),
        ({"output": "a"}, pl.InvalidArgumentError, "already has a column 'a_error'"),
        ({"adapters": "lora.gguf"}, pl.UnsupportedError, 'settings={"adapters"'),
        ({"source": object()}, pl.InvalidArgumentError, "for each actor to load"),
        ({"dataset": ["Hello"]}, pl.InvalidArgumentError, "Dataset"),
    ],
)
def test_a_mistake_raises_before_anything_runs(rows, arguments, error, message):
    with pytest.raises(error, match=message):
        plr.chat(**{"dataset": rows, "source": "any.gguf", **arguments})


def test_asking_for_more_than_the_cluster_has_warns(rows):
    with pytest.warns(RuntimeWarning, match="need 3 CPUs, and the cluster has 2") as caught:
        plr.chat(rows, "any.gguf", actors=3)
    assert caught[0].filename == __file__


# In place


@pytest.fixture
def actor_of(rows, monkeypatch):
    """The object that a stage would have Ray make in each actor."""

    def make(self, actor, *, fn_constructor_args, **_):
        return actor(*fn_constructor_args)

    monkeypatch.setattr(ray.data.Dataset, "map_batches", make)

    def actor_of(stage, source=None, settings=SETTINGS, **options):
        return stage(rows, source or tiny_model("llama"), settings=settings, **options)

    return actor_of


def run(actor, values, column="prompt"):
    return actor(pa.table({column: values})).to_pylist()


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="it needs two CPUs")
@pytest.mark.parametrize(("num_cpus", "threads", "used"), [(1, None, 1), (2, None, 2), (2, 1, 1)])
def test_threads_follow_the_actors_cpus(actor_of, num_cpus, threads, used):
    given = {"n_ctx": 64} | ({"threads": threads} if threads else {})
    actor = actor_of(plr.complete, num_cpus=num_cpus, settings=given)
    assert actor._llm.threads == used


def test_completions_have_the_replys_fields(actor_of, llm):
    tokens = llm.model.vocab.encode("Once upon")
    expected = llm.complete(tokens, logprobs=2, **GREEDY)
    actor = actor_of(plr.complete, output="story", logprobs=2, **GREEDY)
    for [row] in (run(actor, [tokens]), run(actor, ["Once upon"])):
        assert (row["story"], row["story_finish_reason"]) == (expected.text, "length")
        assert (row["story_prompt_tokens"], row["story_completion_tokens"]) == (len(tokens), 3)
        for ours, theirs in zip(row["story_logprobs"], expected.logprobs, strict=True):
            assert ours["token"] == theirs.token
            assert ours["logprob"] == pytest.approx(theirs.logprob, abs=TOLERANCE)
            assert [top["token"] for top in ours["top"]] == [token for token, _ in theirs.top]


def test_an_actor_opens_its_own_adapter(actor_of, llm):
    actor = actor_of(plr.complete, settings={**SETTINGS, "adapters": {tiny_lora(): 2}}, **GREEDY)
    tuned = llm.complete("Hi", adapters={pl.Adapter(llm.model, tiny_lora()): 2}, **GREEDY)
    assert run(actor, ["Hi"])[0]["reply"] == tuned.text != llm.complete("Hi", **GREEDY).text


def test_only_work_that_was_left_unfinished_counts_as_a_death(actor_of, monkeypatch):
    actor = actor_of(plr.complete, **GREEDY)
    for _ in range(5):
        run(actor, ["Poison"])
    with monkeypatch.context() as killed:
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        for _ in range(4):
            run(actor, ["Poison"])
    run(actor, ["Bread"])
    with pytest.raises(pl.EngineError, match=r"died 4 times .*'Poison'"):
        run(actor, ["Poison"])


def test_a_completion_takes_a_thinking_budget(actor_of, llm):
    options = {"thinking": 1, "thinking_tags": ("So", "Done"), **GREEDY}
    [row] = run(actor_of(plr.complete, **options), ["So"])
    assert row["reply"] == llm.complete("So", **options).text != llm.complete("So", **GREEDY).text


def test_a_system_message_goes_before_text_parts_and_messages(actor_of, llm):
    said = [{"role": "user", "content": "Hi"}]
    expected = llm.chat([{"role": "system", "content": "Be brief."}, *said], **GREEDY)
    actor = actor_of(plr.chat, system="Be brief.", **GREEDY)
    for value in ("Hi", ["Hi"], said):
        [row] = run(actor, [value])
        assert row["reply"] == expected.text
        assert row["reply_prompt_tokens"] == expected.usage.prompt_tokens
    for value in (None, [], 7, b"Hi", {"prompt": "Hi"}):
        assert run(actor, [value])[0]["reply_error"].startswith("InvalidArgumentError: messages")


def test_messages_of_different_shapes_share_a_column(actor_of):
    """Arrow gives every message every field, as null."""
    chats = [
        [{"role": "user", "content": "Hi", "name": "Ada"}, {"role": "assistant", "content": "Oh"}],
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}],
    ]
    rows = run(actor_of(plr.chat, continue_final_message=True, **GREEDY), chats)
    assert [row["reply_error"] for row in rows] == [None, None]


def test_a_reply_that_fails_its_schema_is_kept_beside_the_error(actor_of):
    @dataclass
    class Verdict:
        good: bool

    [whole] = run(actor_of(plr.chat, schema=Verdict, show_schema=False, temperature=0), ["Well?"])
    assert whole["reply_error"] is None and json.loads(whole["reply"])["good"] in (True, False)
    [cut] = run(actor_of(plr.chat, schema=Verdict, show_schema=False, max_tokens=1), ["Well?"])
    assert cut["reply"].startswith("{") and cut["reply_error"].startswith("OutputError")


def test_reasoning_and_tool_calls_have_columns(actor_of):
    def weather(city: str):
        """Look up the forecast."""

    template = (UPSTREAM / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text("utf-8")
    markers = dict.fromkeys(["<think>", "</think>", "<tool_call>", "</tool_call>"], "user")
    source = tiny_model("llama", template=template, extra_tokens=markers)
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    say = says(SimpleNamespace(model=pl.Model(source)), f"<think>\nHm.\n</think>\n\n{call}")
    actor = actor_of(plr.chat, source, {**EXACT, "n_ctx": 512}, tools=[weather], sampler=say)
    [row] = run(actor, ["Rain?"])
    assert (row["reply_reasoning"].strip(), row["reply_finish_reason"]) == ("Hm.", "tool_calls")
    [made] = row["reply_tool_calls"]
    assert (made["name"], json.loads(made["arguments"])) == ("weather", {"city": "Oslo"})


@pytest.mark.parametrize("stage", [plr.chat, plr.complete, plr.embed])
def test_the_schema_is_the_same_with_errors_without_and_with_no_rows(actor_of, stage):
    options = {"source": bert()} if stage is plr.embed else {"logprobs": 1, **GREEDY}
    actor = actor_of(stage, column="text", **options)
    batches = [pa.table({"text": pa.array(v, pa.string())}) for v in (["a"], [None], [])]
    good, bad, empty = (actor(batch).schema for batch in batches)
    assert good == bad == empty and pa.null() not in good.types


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        (plr.complete, {"source": "absent.gguf"}, "no such file"),
        (plr.complete, {"regex": "("}, "regex"),
        (plr.chat, {"source": lambda: tiny_model("llama", template=None)}, "template"),
        (plr.chat, {"source": bert}, "Embedder"),
        (plr.embed, {"source": bert, "prompt": "question"}, "prompt"),
    ],
)
def test_a_fault_that_every_row_would_share_stops_the_actor(actor_of, stage, options, message):
    with pytest.raises(pl.Error, match=message):
        actor_of(stage, **{name: v() if callable(v) else v for name, v in options.items()})


def test_an_actor_checks_columns_that_were_not_known_before(actor_of):
    with pytest.raises(pl.InvalidArgumentError, match="no column 'prompt'"):
        run(actor_of(plr.complete), ["Hello"], column="question")


def test_only_the_bad_texts_of_a_batch_fail(actor_of, embedder):
    actor = actor_of(plr.embed, bert(), {**SETTINGS, "normalize": False})
    good = {text: embedder.embed(text, normalize=False) for text in ("a", "the tide", "")}

    @settings(max_examples=25)
    @given(st.lists(st.sampled_from([*good, None, TOO_LONG]), max_size=9))
    def check(texts):
        for text, row in zip(texts, run(actor, texts, "text"), strict=True):
            assert (row["embedding_error"] is None) == (text in good)
            if text in good:
                assert np.allclose(row["embedding"], good[text], atol=TOLERANCE)

    check()


def test_without_pooling_each_token_has_a_vector(actor_of):
    actor = actor_of(plr.embed, bert(), {**SETTINGS, "pooling": "none"}, truncate=True)
    rows = run(actor, ["a", TOO_LONG], "text")
    assert [len(row["embedding"]) for row in rows] == [3, 64]


def test_without_ray_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "pyllama.ray")
    with pytest.raises(ImportError, match=r"\.\[ray\]"):
        import pyllama.ray  # noqa: F401
