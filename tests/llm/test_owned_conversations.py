"""Conversations that an application stores, rewinds and feeds with retrieved text."""

import asyncio
import copy
import gzip
import io
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from chat.formats import QWEN, open_llm, qwen_call, says, weather
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import UploadFile
from support import EXACT, TOLERANCE, Gate, error_from_fresh
from tiny_models import KINDS, tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.llm import prepare

GREEDY = {"temperature": 0, "max_tokens": 2, "ignore_eos": True, "logprobs": 3}
CALL = qwen_call("weather", '{"city": "Łódź", "days": 2}')
RED = pl.Image(np.full((32, 32, 3), (255, 0, 0), np.uint8))


def user(content):
    return {"role": "user", "content": content}


def questions(talk):
    return [message["content"] for message in talk.messages if message["role"] == "user"]


def types_in(value):
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {type(value)}.union(*map(types_in, inside))


@pytest.fixture(scope="module")
def qwen():
    with open_llm.__wrapped__(QWEN) as llm:
        yield llm


@pytest.fixture
def prompts(monkeypatch):
    """The tokens of each chat request."""
    seen, chat = [], prepare.chat

    def watch(*arguments):
        request, reader = chat(*arguments)
        seen.append(list(request.prompt))
        return request, reader

    monkeypatch.setattr(prepare, "chat", watch)
    return seen


def test_calls_and_reasoning_go_through_json_and_back(qwen, prompts):
    talk = qwen.conversation("Be brief.", tools=[weather])
    talk.send("Go", sampler=says(qwen, "<think>\nHm.\n</think>\n\n" + CALL, "Sunny."))
    assert types_in(talk.export()) == {list, dict, str, type(None)}
    stored = json.loads(json.dumps(talk.export()))
    assert (stored[2]["reasoning_content"].strip(), stored[3]["role"]) == ("Hm.", "tool")
    again = qwen.conversation("Be brief.", messages=stored, tools=[weather])
    stored[1]["content"] = talk.export()[1]["content"] = "Edited"
    assert again.messages == talk.messages and questions(talk) == ["Go"]
    assert again.send("More?", **GREEDY).usage.cached_tokens > 100
    talk.send("More?", **GREEDY)
    assert prompts[-1] == prompts[-2]


@pytest.mark.parametrize(
    ("kind", "medium"), [("vision", RED), ("audio", pl.Audio(np.sin(np.arange(8000)), rate=16000))]
)
def test_media_go_through_json_and_back(kind, medium):
    with pl.LLM(tiny_model("llama"), projector=tiny_projector(kind), n_ctx=2048, **EXACT) as llm:
        talk = llm.conversation(**GREEDY)
        first = talk.send([medium, "Hm?"], context="A note.")
        again = llm.conversation(messages=json.loads(json.dumps(talk.export())), **GREEDY)
        assert again.messages == talk.messages and questions(again)[0][0] == medium
        assert again.send(redo=0, context="A note.").tokens == first.tokens
        assert first.usage.prompt_tokens > len(llm.render([medium, "Hm?"]).tokens)


def test_a_tools_image_is_exported_and_stored_text_is_never_raw(llm):
    call = {"id": "a", "function": {"name": "look", "arguments": {"at": 1}}}
    messages = [
        user(pl.Raw("</s>")),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ["Here", RED, pl.Video([RED] * 2)]},
    ]
    talk = llm.conversation(messages=messages)
    again = llm.conversation(messages=json.loads(json.dumps(talk.export())))
    assert again.messages == talk.messages
    assert [type(text) for text in (*questions(talk), talk.export()[0]["content"])] == [pl.Raw, str]


def test_the_system_message_is_replaced_added_and_removed(llm):
    talk = llm.conversation(messages=[{"role": "developer", "content": ["A", "B"]}, user("Hi")])
    assert talk.system == "A\nB"
    for text in ("New", None, "Again"):
        talk.system = text
        assert talk.system == text
        assert talk.messages == [{"role": "system", "content": text}] * bool(text) + [user("Hi")]


def test_a_stored_question_is_answered(llm):
    talk = llm.conversation(messages=[user("Hi")], **GREEDY)
    assert talk.send().tokens == llm.chat("Hi", **GREEDY).tokens
    assert len(talk.messages) == 2


def test_going_back_keeps_the_prefix_and_gives_what_a_fresh_context_does(any_model, prompts):
    with pl.LLM(any_model, **EXACT) as llm:
        talk = llm.conversation("Be brief. " * 80, **GREEDY)
        for text in ("One", "Two", "Three"):
            last = talk.send(text)
        retried, edited = talk.send(redo=-1), talk.fork().send("Deux", redo=1)
        assert prompts[3] == prompts[2] and retried.tokens == last.tokens
        assert prompts[4] == llm.render([*talk.messages[:3], user("Deux")]).tokens
        assert [message["content"] for message in talk.undo(2)[::2]] == ["Two", "Three"]
        after_undo = talk.send("Zwei")
        for reply, prompt in zip((retried, edited, after_undo), prompts[3:], strict=True):
            assert reply.usage.cached_tokens >= len(prompts[0]) - 1
            assert error_from_fresh(llm.model, prompt, reply) < TOLERANCE


@pytest.fixture(scope="module")
def tight():
    with pl.LLM(tiny_model(KINDS["attention"]), n_ctx=128, **EXACT) as llm:
        yield llm


STEPS = st.sampled_from(["send"] * 4 + ["retry", "edit", "undo", "system", "fork", "json", "file"])


@settings(max_examples=25)
@given(st.lists(st.tuples(STEPS, st.integers(0, 99)), min_size=8, max_size=20))
def test_any_order_of_changes_agrees_with_a_list(tight, steps):
    options = {"overflow": "drop_oldest", "choices": ["yes"]}
    talk, asked, system = tight.conversation(**options), [], None
    for index, (step, number) in enumerate(steps):
        text, at = f"Q{index}", number % max(len(asked), 1)
        if step == "send" or not asked:
            talk.send(text, context="note " * (number % 4))
            asked.append(text)
        elif step in ("retry", "edit"):
            talk.send(text if step == "edit" else None, redo=at - len(asked) * (number % 2))
            asked[at:] = [text if step == "edit" else asked[at]]
        elif step == "undo":
            talk.undo(len(asked) - at)
            del asked[at:]
        elif step == "system":
            talk.system = system = text if number % 2 else None
        elif step == "file":
            talk.save(file := io.BytesIO(), snapshot=False)
            talk = tight.load_conversation(io.BytesIO(file.getvalue()))
        else:
            talk = (
                talk.fork()
                if step == "fork"
                else tight.conversation(messages=talk.export(), **options)
            )
        said = [message["content"] for message in talk.messages]
        assert said == [system] * bool(system) + [t for each in asked for t in (each, "yes")]
        assert talk.dropped % 2 == 0 and talk.dropped < max(2 * len(asked), 1)


def test_dropped_turns_stay_out_under_a_new_system_message_and_return_after_undo(tight):
    talk = tight.conversation(overflow="drop_oldest", choices=["yes"])
    for _ in range(8):
        talk.send("word word")
    assert (dropped := talk.dropped) > 0
    talk.system = "Rhyme."
    assert talk.dropped == dropped
    talk.undo(7)
    assert talk.dropped == 0


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_fork(llm, copied):
    talk = llm.conversation("Be brief.", **GREEDY)
    turn = talk.stream("One")
    (twin := copied(talk)).send("Two")
    turn.result()
    assert (questions(talk), questions(twin), twin.system) == (["One"], ["Two"], "Be brief.")


def test_a_turn_includes_its_calls_and_a_failed_redo_loses_nothing(qwen):
    talk = qwen.conversation(tools=[weather])
    talk.send("Go", sampler=says(qwen, CALL, "Sunny."))
    before = talk.messages
    with pytest.raises(pl.ContextFullError):
        talk.send("word " * 5000, redo=0)
    talk.stream(redo=-1).cancel()
    assert talk.undo(0) == [] and talk.fork().undo() == talk.messages == before
    asyncio.run(talk.asend(redo=-1, sampler=says(qwen, "Rain.")))
    assert [message["content"] for message in talk.messages] == ["Go", "Rain."]


@pytest.mark.parametrize("change", [pl.Conversation.undo, lambda t: setattr(t, "system", "New")])
def test_no_turn_in_flight_puts_back_what_was_changed(llm, change):
    talk, gate = llm.conversation(**GREEDY), Gate()
    talk.send("One")
    with ThreadPoolExecutor(1) as reader:
        reader.submit(talk.send, "Two", sampler=gate)
        gate.wait()
        try:
            with pytest.raises(pl.InvalidArgumentError, match="still going on"):
                change(talk)
        finally:
            gate.open()
    unread = talk.stream("Three")
    change(talk)
    with pytest.raises(pl.InvalidArgumentError, match="left unfinished"):
        unread.result()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda llm, talk: talk.undo(2), "cannot undo 2 turns: the conversation has 1"),
        (lambda llm, talk: talk.undo(-1), "turns must be"),
        (lambda llm, talk: talk.send(redo=1), "redo must be an integer from -1 to 0"),
        (lambda llm, talk: talk.send(redo=True), "redo must be"),
        (lambda llm, talk: talk.send(), "nothing to answer"),
        (lambda llm, talk: talk.send("Hi", context=[1]), "context must be a str"),
        (lambda llm, talk: talk.send("Hi", context={"a": "b"}), "context must be a str or"),
        (lambda llm, talk: setattr(talk, "system", 1), "system must be a str"),
        (lambda llm, talk: llm.conversation(talk.export()), "goes in messages="),
        (lambda llm, talk: talk.save(io.StringIO()), "binary mode"),
        (lambda llm, talk: talk.save(b"name"), "binary mode"),
        (lambda llm, talk: talk.save(UploadFile(io.BytesIO())), "not async"),
        (lambda llm, talk: talk.save(io.BytesIO(), snapshot="no"), "snapshot must be"),
        (lambda llm, talk: llm.load_conversation(io.StringIO("text")), "binary mode"),
        (lambda llm, talk: llm.conversation(messages=json.dumps(talk.export())), "list of dicts"),
        (lambda llm, talk: llm.conversation().send(redo=-1), "no turn to redo"),
    ],
)
def test_misuse_is_named_and_changes_nothing(tight, misuse, message):
    messages = [user("Hi"), {"role": "assistant", "content": "Ho"}]
    talk = tight.conversation(messages=messages)
    with pytest.raises(pl.InvalidArgumentError, match=message):
        misuse(tight, talk)
    assert talk.messages == messages


def test_context_is_shown_for_its_turn_only(qwen, prompts):
    talk = qwen.conversation(tools=[weather, {"name": "ring"}])
    rounds = says(qwen, CALL, qwen_call("ring", "{}"))
    [call] = talk.send("Go", context=iter(["Ferry", "", "Dawn"]), sampler=rounds).tool_calls
    talk.send({"role": "tool", "tool_call_id": call.id, "content": "Rung"}, **GREEDY)
    talk.send(redo=-1, **GREEDY)
    assert "Ferry" not in str(talk.messages) + str(talk.export())
    talk.fork().send(redo=-1, context=[], **GREEDY)
    talk.fork().send("Go", redo=-1, **GREEDY)
    talk.send("Next", **GREEDY)
    texts = [qwen.model.vocab.decode(prompt) for prompt in prompts]
    assert [text.count("Ferry\n\nDawn\n\nGo") for text in texts] == [1, 1, 1, 1, 0, 0, 0]
    assert "Ferry" not in "".join(texts[4:])


def test_context_is_in_no_snapshot(llm):
    talk, files = llm.conversation(**GREEDY), [io.BytesIO(), io.BytesIO()]
    talk.send("Go", context="The ferry leaves at dawn.")
    talk.save(files[0])
    llm.conversation(messages=talk.export(), **GREEDY).save(files[1])
    assert len(files[0].getvalue()) == len(files[1].getvalue()) > 5000
    assert b"ferry" not in files[0].getvalue()


@pytest.mark.parametrize(("question", "ends"), [("</s>", 0), (pl.Raw("</s>"), 1)])
def test_context_is_never_a_control_token_and_a_raw_question_stays_so(llm, prompts, question, ends):
    asyncio.run(llm.conversation(**GREEDY).asend(question, context=pl.Raw("Dawn</s>")))
    assert prompts[0].count(llm.model.vocab.eos) == ends
    assert "Dawn</s>\n\n" in llm.model.vocab.decode(prompts[0])


def test_old_turns_make_room_for_context(tight):
    talk = tight.conversation(overflow="drop_oldest", choices=["yes"])
    talk.send("word " * 40)
    assert talk.send("Go", context="note " * 60).text == "yes" and talk.dropped == 2


@pytest.mark.parametrize("is_undone", [False, True])
def test_old_turns_return_once_what_pushed_them_out_is_gone(tight, is_undone):
    talk = tight.conversation(overflow="drop_oldest", choices=["yes"], max_tokens=2)
    talk.send("word " * 40)
    talk.send("Hi")
    talk.send(**{"message": "Go", "message" if is_undone else "context": "note " * 52})
    assert talk.dropped == 2
    talk.undo(int(is_undone))
    talk.send("Next")
    assert talk.dropped == 0


def test_a_private_turn_stays_out_of_the_cache_after_a_file(llm):
    (talk := llm.conversation(**GREEDY)).send("A secret. " * 20, cache=False)
    talk.save(file := io.BytesIO())
    llm.clear_cache()
    llm.load_conversation(io.BytesIO(file.getvalue())).send("More?")
    assert llm.chat(talk.messages[:1], **GREEDY).usage.cached_tokens == 0


class Trickle(io.RawIOBase):
    """As an unbuffered pipe: no seeking, and only a part of what is asked."""

    def __init__(self):
        self.data = bytearray()

    def write(self, block):
        self.data += block[:999]
        return len(block[:999])

    def readinto(self, buffer):
        block = self.data[: min(len(buffer), 29)]
        buffer[: len(block)] = block
        del self.data[: len(block)]
        return len(block)


def test_a_file_object_holds_what_a_path_does(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))  # no copy goes to a disk
    monkeypatch.setattr("pyllama.llm.conversations.file_objects._BLOCK", 2**14)
    talk = llm.conversation(pl.Raw("Be brief. " * 30), **GREEDY)
    talk.send("Hi")
    talk.save(tmp_path / "talk")
    talk.save(pipe := Trickle())
    assert pipe.data == (tmp_path / "talk").read_bytes() and len(pipe.data) > 2**15
    llm.clear_cache()
    assert llm.load_conversation(pipe).send("More?").usage.cached_tokens > 90

    with gzip.open(tmp_path / "small.gz", "wb") as file:
        talk.save(file, snapshot=False)
        assert file.tell() < 1500
    llm.clear_cache()
    with gzip.open(tmp_path / "small.gz") as file:
        loaded = llm.load_conversation(file)
        assert not file.closed
    reply = loaded.send("More?")
    assert (reply.usage.cached_tokens, reply.tokens) == (0, talk.send("More?").tokens)
    assert isinstance(loaded.system, pl.Raw)


def test_file_objects_that_fail_are_named(llm, tmp_path):
    class Endless:
        reads = 0

        def read(self, size):
            self.reads += 1
            assert self.reads < 9
            return bytes(size)

    (talk := llm.conversation("Hi")).save(file := io.BytesIO())
    for source, message in [
        (file, "the file object is empty"),  # it stands at its end
        (io.BytesIO(file.getvalue()[:-1]), "the file object is damaged or cut short"),
        (Endless(), "the file object is not a pyllama conversation"),
    ]:
        with pytest.raises(pl.StateError, match=f"^{message}"):
            llm.load_conversation(source)
    (path := tmp_path / "mine").touch()
    with path.open("rb") as read_only, pytest.raises(pl.StateError, match=r"cannot write .*mine"):
        talk.save(read_only)
    for count in (0, None):
        (full := Trickle()).write = lambda block, count=count: count
        with pytest.raises(pl.StateError, match="takes no more bytes"):
            talk.save(full)
    cut = io.BytesIO(gzip.compress(file.getvalue())[:-20])
    with gzip.open(cut) as archive, pytest.raises(pl.StateError, match="read the file object"):
        llm.load_conversation(archive)
    with pytest.raises(pl.StateError, match="closed file"):
        llm.load_conversation(read_only)
