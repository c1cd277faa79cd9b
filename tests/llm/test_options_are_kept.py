"""An option holds wherever it can be given, however it is given."""

import asyncio
import itertools
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import PIL.Image
import pytest
from support import EXACT, TOLERANCE, Gate, fresh_logprobs, log_softmax, random_tokens, wait_until
from tiny_lora import tiny_lora
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.core.media.projector import Projector
from pyllama.runtime import runtime

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
SECRET = "The password is swordfish. " * 4


def test_an_iterator_serves_every_request(llm):
    whole = llm.chat("Hi", **GREEDY).text
    stop = whole[6:9]
    cut = whole[: whole.index(stop)]
    assert [r.text for r in llm.chat_many(["Hi"] * 3, stop=iter([stop]), **GREEDY)] == [cut] * 3
    talk = llm.conversation(stop=iter([stop]), **GREEDY)
    assert [talk.fork().send("Hi").text for _ in range(2)] == [cut] * 2
    assert llm.conversation(**GREEDY).send("Hi", stop=iter([stop])).text == cut


@pytest.mark.parametrize(
    "call",
    [
        lambda llm, endless: llm.complete(endless),
        lambda llm, endless: llm.chat(endless),
        lambda llm, endless: llm.chat_many(endless),
        lambda llm, endless: llm.complete("Hi", stop=endless),
        lambda llm, endless: llm.score("Hi", endless),
        lambda llm, endless: llm.model.vocab.decode(endless),
    ],
)
def test_an_endless_iterator_is_refused(llm, call):
    with pytest.raises(pl.InvalidArgumentError):
        call(llm, itertools.repeat(5))


def conversation_saved(llm, path, **options):
    talk = llm.conversation(SECRET, max_tokens=1, **options)
    talk.send("Hi")
    talk.save(path)


def conversation_loaded(llm, path, **options):
    with pl.LLM(llm.model, n_ctx=512, **EXACT) as other:
        conversation_saved(other, path)
    llm.load_conversation(path, **options)


def secret(llm):
    return llm.render([{"role": "system", "content": SECRET}, {"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    "use",
    [
        conversation_saved,
        conversation_loaded,
        lambda llm, path, **options: llm.save_state(path, secret(llm), **options),
        lambda llm, path, **options: llm.score(secret(llm), [" yes"], **options),
        lambda llm, path, **options: llm.perplexity(secret(llm), **options),
    ],
)
@pytest.mark.parametrize(
    ("defaults", "options", "is_kept"),
    [({}, {}, True), ({}, {"cache": False}, False), ({"cache": False}, {}, False)],
)
def test_what_is_read_without_the_cache_stays_out_of_it(
    model, tmp_path, use, defaults, options, is_kept
):
    with pl.LLM(model, n_ctx=512, defaults=defaults, **EXACT) as llm:
        use(llm, tmp_path / "file", **options)
        assert (
            llm.complete(secret(llm), max_tokens=1, cache=True).usage.cached_tokens > 0
        ) == is_kept


def test_a_saved_conversation_keeps_its_options(llm, tmp_path):
    options = {
        "logit_bias": {500: 2.5, 501: float("-inf")},
        "stop": ["żółw"],
        "now": datetime(2020, 1, 2),
        "grammar": 'root ::= "never"',
        "grammar_triggers": [re.compile("ne+ver", re.IGNORECASE), "never", 502],
        "temperature": 0.7,
        "seed": 3,
        "max_tokens": 5,
    }
    talk = llm.conversation(**options)
    talk.send("Hi")
    talk.save(first := tmp_path / "first")
    loaded = llm.load_conversation(first)
    loaded.save(second := tmp_path / "second")
    assert second.read_bytes() == first.read_bytes()
    assert loaded.send("More").tokens == talk.send("More").tokens
    assert len(llm.load_conversation(first, max_tokens=2).send("More").tokens) == 2


def test_and_its_schema(llm, tmp_path):
    llm.conversation(schema=bool).save(path := tmp_path / "talk")
    assert llm.load_conversation(path).send("Is it?").value in (True, False)
    assert llm.load_conversation(path, choices=["maybe"]).send("Is it?").text == "maybe"


def test_and_its_adapters_or_says_what_is_missing(tmp_path):
    with pl.LLM(tiny_model("llama"), n_ctx=128, **EXACT) as llm:
        talk = llm.conversation(adapters={pl.Adapter(llm.model, tiny_lora()): 2}, **GREEDY)
        talk.save(path := tmp_path / "talk")
        tuned = talk.send("Hi").tokens
        llm.conversation(sampler=lambda logits, history: None).save(tmp_path / "sampled")
    with pl.LLM(tiny_model("llama"), n_ctx=128, **EXACT) as llm:
        with pytest.raises(pl.StateError, match="adapter 'lora"):
            llm.load_conversation(path)
        with pytest.raises(pl.StateError, match="with a sampler"):
            llm.load_conversation(tmp_path / "sampled")
        assert llm.load_conversation(path, adapters=[]).send("Hi").tokens != tuned
        with pl.Adapter(llm.model, tiny_lora("renamed.gguf")):
            assert llm.load_conversation(path).send("Hi").tokens == tuned


def test_and_the_adapters_of_its_llm(model, llm, tmp_path):
    with pl.LLM(tiny_model("llama"), n_ctx=128, adapters=tiny_lora(), **EXACT) as tuned:
        tuned.conversation().save(tmp_path / "talk")
        assert tuned.load_conversation(tmp_path / "talk").messages == []
    with pytest.raises(pl.StateError, match="adapter 'lora"):
        llm.load_conversation(tmp_path / "talk")


def test_one_private_turn_keeps_a_save_out_of_the_cache(llm, tmp_path):
    talk = llm.conversation(SECRET, max_tokens=1)
    talk.send("Hi", cache=False)
    talk.fork().save(tmp_path / "talk")
    assert llm.status().cached_tokens == 0


def test_dropping_leaves_room_for_the_llms_own_max_tokens(model):
    with pl.LLM(model, n_ctx=128, defaults={"max_tokens": 60, "ignore_eos": True}, **EXACT) as llm:
        talk = llm.conversation(overflow="drop_oldest")
        talk.send("word " * 40, max_tokens=20)
        assert (len(talk.send("Go on").tokens), talk.dropped) == (60, 2)


def test_t5_pauses_and_drafts(monkeypatch):
    pauses = []
    monkeypatch.setattr(runtime, "sleep", pauses.append)
    options = GREEDY | {"max_tokens": 40, "logit_bias": {500: 100}}
    with pl.LLM(tiny_model("t5"), n_ctx=64, prompt_pause=0.25, **EXACT) as llm:
        drafted = llm.complete("Hi there", logprobs=0, **options)
    assert pauses == [0.25]
    with pl.LLM(tiny_model("t5"), n_ctx=64, draft=False, **EXACT) as llm:
        plain = llm.complete("Hi there", logprobs=0, **options)
    assert drafted.usage.accepted_tokens > 0 == plain.usage.accepted_tokens
    expected = [pytest.approx(entry.logprob, abs=TOLERANCE) for entry in plain.logprobs]
    assert [entry.logprob for entry in drafted.logprobs] == expected
    with pytest.raises(pl.UnsupportedError, match="draft model"):
        pl.LLM(tiny_model("t5"), draft=tiny_model("llama"))


def test_a_state_saved_after_a_loaded_one_has_its_own_logits(llm, model, tmp_path):
    tokens = random_tokens(30)
    with pl.Context(model, n_ctx=512, **EXACT) as context, pl.Batch(context) as batch:
        batch.add(tokens[:20])
        context.decode(batch)
        context.save().write(tmp_path / "short")
    llm.load_state(tmp_path / "short")
    llm.save_state(tmp_path / "long", tokens)
    row = log_softmax(pl.State.read(tmp_path / "long").logits)
    assert abs(row - fresh_logprobs(model, tokens)[0]).max() < TOLERANCE


def test_text_does_not_wait_for_an_image(monkeypatch):
    gate, project = Gate(), Projector.project
    monkeypatch.setattr(Projector, "project", lambda *given: gate(None, []) or project(*given))

    async def both(llm):
        seeing = llm.stream_chat([pl.Image(PIL.Image.new("RGB", (32, 32))), "What?"], max_tokens=1)
        await asyncio.to_thread(gate.wait)
        try:
            said = await asyncio.wait_for(llm.achat("Hi", max_tokens=1), 30)
        finally:
            gate.open()
        return said, await seeing.aresult()

    with pl.LLM(tiny_model("llama"), n_ctx=128, projector=tiny_projector("vision"), **EXACT) as llm:
        assert [len(reply.tokens) for reply in asyncio.run(both(llm))] == [1, 1]


def test_the_bad_item_of_many_is_named(llm):
    with pytest.raises(pl.ContextFullError, match=r"^prompts\[1\]: "):
        llm.chat_many(["Hi", "word " * 600, "Ho"], max_tokens=1)
    with pytest.raises(pl.InvalidArgumentError, match=r"^prompts\[2\]: "):
        llm.complete_many(["Hi", "Ho", 7], max_tokens=1)


def test_an_abandoned_stream_gives_way(llm):
    talk = llm.conversation(**GREEDY)
    next(kept_by_a_notebook := talk.stream("First"))
    talk.send("Second")
    assert [message["content"] for message in talk.messages[::2]] == ["Second"]
    with pytest.raises(pl.InvalidArgumentError, match="left unfinished"):
        kept_by_a_notebook.result()


def test_but_not_between_two_chunks_that_another_thread_reads(llm):
    talk = llm.conversation(**GREEDY)
    with ThreadPoolExecutor(1) as reader:
        reader.submit(next, turn := talk.stream("First")).result()
        with pytest.raises(pl.InvalidArgumentError, match="still going on"):
            talk.send("Second")
    assert turn.result().finish_reason == "length"


def test_a_cancel_is_no_error(model, caplog):
    caplog.set_level(5, "pyllama.engine")
    with pl.LLM(model, n_ctx=4096, n_ubatch=2048, n_batch=2048, **EXACT) as llm:
        for seed in range(50):
            stream = llm.stream_complete(random_tokens(4000, seed))
            wait_until(lambda: llm.status().running)
            stream.cancel()
            llm.complete("Hi", max_tokens=1)
            if "failed to compute graph" in caplog.text:
                break
    assert "failed to compute graph" in caplog.text
    assert [record for record in caplog.records if record.levelno > logging.WARNING] == []
