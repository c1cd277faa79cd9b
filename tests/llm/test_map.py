"""`map` and `amap`, and replies as plain data."""

import asyncio
import copy
import dataclasses
import datetime
import itertools
import json
import pickle
import threading
from typing import Any

import pydantic
import pytest
from support import wait_until

import pyllama as pl
from pyllama.testing import scripted

GREEDY = {"temperature": 0, "max_tokens": 3}
USER = {"role": "user", "content": "Hi"}


def through_amap(llm, items, into, **options):
    async def read():
        async for reply in llm.amap(items, **options):
            into.append(reply)

    asyncio.run(read())


def through_map(llm, items, into, **options):
    for reply in llm.map(items, **options):
        into.append(reply)


@pytest.fixture(params=[through_map, through_amap])
def mapped(request, llm):
    def run(items, into=None, **options):
        request.param(llm, items, into := [] if into is None else into, **options)
        return into

    return run


def is_idle(llm):
    return (llm.status().running, llm.status().queued) == (0, 0)


def test_each_form_of_item_equals_a_call_of_its_own(llm, mapped):
    brief, own = ({"role": "system", "content": text} for text in ("Be brief.", "Be long."))
    items = ["Hi", [USER], {"prompt": "Hi", "id": 7, "seed": float("nan")}, {"messages": [USER]}]
    items += [[own, USER], {"prompt": "Hi", "max_tokens": 1.0}]
    one, other = (llm.chat([system, USER], **GREEDY).tokens for system in (brief, own))
    replies = mapped(iter(items), system="Be brief.", **GREEDY)
    assert [reply.tokens for reply in replies] == [one, one, one, one, other, one[:1]]
    replies = mapped(["Hi", {"prompt": "Hi"}], complete=True, **GREEDY)
    assert [reply.tokens for reply in replies] == [llm.complete("Hi", **GREEDY).tokens] * 2


def test_replies_keep_their_order(mapped):
    words = ["so on " * (9 - n % 10) + str(n) for n in range(25)]
    replies = mapped(({"prompt": "Hi", "choices": [word]} for word in words), regex="x")
    assert [reply.value for reply in replies] == words


def test_a_bad_item_is_raised_in_its_turn_or_yielded(llm, mapped):
    items = ["a", {"prompt": "b", "temprature": 1}, 7, "word " * 999, "c"]
    kinds = [pl.Reply, *[pl.InvalidArgumentError] * 2, pl.ContextFullError, pl.Reply]
    assert list(map(type, mapped(items, return_exceptions=True, **GREEDY))) == kinds
    with pytest.raises(pl.InvalidArgumentError, match=r"prompts\[1\]: .*'temperature'"):
        mapped(items, before := [], **GREEDY)
    assert len(before) == 1
    wait_until(lambda: is_idle(llm), 5)


def test_what_came_before_a_failing_iterable_counts(mapped):
    with pytest.raises(ZeroDivisionError):
        mapped((str(1 / n) for n in (2, 1, 0)), before := [], return_exceptions=True, **GREEDY)
    assert len(before) == 2


@pytest.mark.parametrize("prompts", ["one", {"prompt": "one"}, 7])
def test_mistakes_raise_at_the_call(llm, prompts):
    for call in (llm.map, llm.amap):
        with pytest.raises(pl.InvalidArgumentError, match="iterable of prompts"):
            call(prompts)
        with pytest.raises(TypeError, match="return_exceptions"):
            call([], return_exception=True)


def test_an_endless_iterable_is_read_only_so_far_ahead(llm):
    taken = itertools.count()
    slow = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
    quick = ({"prompt": "a", "max_tokens": 0} for _ in taken)
    replies = llm.map(itertools.chain([slow], quick), complete=True)
    assert len(next(replies).tokens) == 200
    assert 2 * llm.parallel < next(taken) < 32 * llm.parallel
    del replies
    wait_until(lambda: is_idle(llm), 5)


def test_amap_gives_a_reply_while_it_waits_for_the_next_item(llm):
    async def talk():
        answered = asyncio.Event()

        async def items():
            yield "a"
            await answered.wait()
            yield "b"

        return [answered.set() async for _ in llm.amap(items(), **GREEDY)]

    assert len(asyncio.run(asyncio.wait_for(talk(), 20))) == 2


@pytest.mark.parametrize("keeps", [False, True])
def test_ctrl_c_loses_nothing_that_was_finished(llm, keeps):
    release, replies = threading.Event(), []

    def hold_the_worker(logits, history):
        if len(history) > 40:
            held.set()
            release.wait(20)

    def items():
        yield {"prompt": "a", "max_tokens": 2}
        yield {"prompt": "b", "max_tokens": 99, "sampler": hold_the_worker}
        yield {"prompt": "c", "max_tokens": 2}
        held.wait(20)
        raise KeyboardInterrupt

    held = threading.Event()
    with pytest.raises(KeyboardInterrupt):
        through_map(llm, items(), replies, complete=True, ignore_eos=True, return_exceptions=keeps)
    release.set()
    assert list(map(type, replies)) == [pl.Reply, *[pl.OutputError, pl.Reply] * keeps]
    wait_until(lambda: is_idle(llm), 5)


def test_closing_ends_an_endless_one(model):
    for through in (through_map, through_amap):
        llm = pl.LLM(model, n_ctx=64, threads=1)
        items = (each.close() or "a" for each in itertools.repeat(llm))
        with pytest.raises(pl.ClosedError):
            through(llm, items, [], return_exceptions=True)


def test_an_item_may_have_its_own_system_message():
    items = ["a", {"prompt": "b", "system": "Mine"}, {"prompt": "c", "system": None}]
    with scripted(lambda request: request.messages[0]["content"]) as llm:
        assert list(map(str, llm.map(items, system="Ours"))) == ["Ours", "Mine", "Ours"]
        assert list(map(str, llm.map(items))) == ["a", "Mine", "c"]
        with pytest.raises(pl.InvalidArgumentError, match="system must be a str"):
            next(llm.map([{"prompt": "a", "system": 1}]))
        with pytest.raises(pl.InvalidArgumentError, match="system needs a chat template"):
            next(llm.map(items[1:], complete=True))


def test_a_tables_rows_are_items_however_they_are_read():
    import pandas as pd

    class Indexed:  # as a Dataset of torch
        def __getitem__(self, index):
            return frame.to_dict("records")[index]

    frame = pd.DataFrame({"id": ["x", "y"], "prompt": ["abc", "def"], "max_tokens": [1, None]})
    with scripted(lambda request: request.messages[0]["content"]) as llm:
        for rows in (
            Indexed(),
            (row for _, row in frame.iterrows()),
            frame.itertuples(index=False),
            frame.convert_dtypes().itertuples(index=False),
        ):
            assert list(map(str, llm.map(rows))) == ["a", "def"]


def test_n_is_refused_by_name_where_there_is_one_reply_to_each(llm):
    for call in (llm.map, llm.chat_many, llm.conversation().send):
        with pytest.raises(TypeError, match="only chat, complete"):
            call(["Hi"], n=2)
    with pytest.raises(pl.InvalidArgumentError, match="only chat, complete"):
        next(llm.map([{"prompt": "Hi", "n": 2}]))


class Visit(pydantic.BaseModel):
    day: datetime.date = pydantic.Field(alias="on")


WHOLE = pl.Reply(text="hi", value=Visit(on="2020-01-02"))


@pytest.fixture
def cut(llm):
    return llm.chat("Hi", schema=Visit, max_tokens=1)


def test_every_copy_of_a_reply_with_no_value_says_so(cut):
    for same in (
        cut,
        copy.deepcopy(cut),
        pickle.loads(pickle.dumps(cut)),
        dataclasses.replace(cut),
        pl.Reply(**vars(cut)),
        pydantic.TypeAdapter(pl.Reply).validate_python(cut.to_dict()),
    ):
        assert isinstance(same, pl.Reply) and same == cut and "cut short" in repr(same)
        with pytest.raises(pl.OutputError, match="cut short"):
            _ = same.value
    assert pl.Reply(text="hi").value is None


def test_replies_are_rows_of_a_data_frame(cut):
    import pandas as pd

    frame = pd.DataFrame([cut, WHOLE])
    assert list(frame["value"].isna()) == [True, False] and frame["value"][1] == WHOLE.value
    assert set(frame) == set(WHOLE.to_dict()) == set(cut.to_dict())
    assert [name for name in frame if name.startswith("_")] == []


@pytest.mark.parametrize("declared", [None, Any, pl.Reply, pl.Reply[Visit], pl.Reply | str])
def test_a_route_gives_what_to_dict_does(cut, declared):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    app, expected = FastAPI(), json.loads(json.dumps([WHOLE.to_dict(), cut.to_dict()]))
    assert [each["value"] for each in expected] == [{"on": "2020-01-02"}, None]
    if declared in (None, Any):
        del expected[1]["value"]
    app.get("/", response_model=declared and list[declared])(lambda: [WHOLE, cut])
    assert TestClient(app).get("/").json() == expected
