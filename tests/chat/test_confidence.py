"""`Reply.confidence`, against `score` and against odds that a test sets."""

import math
from typing import Literal

import numpy as np
import pytest
from chat.formats import QWEN, open_llm, says, weather
from support import EXACT, SMOLLM

import pyllama as pl
from pyllama.runtime.constraints.answer import Answer
from pyllama.runtime.constraints.base import Constraint

COLOURS = ["red", "green", "blue"]


def test_an_enum_agrees_with_score(llm):
    """Each way to begin a value counts for it."""
    pieces, prompt = llm.model.vocab.pieces(), llm.tokenize("A colour:").tokens
    odds = {}
    for colour in COLOURS:
        starts = [
            [t] for t, piece in enumerate(pieces) if piece and colour.encode().startswith(piece)
        ]
        odds[colour] = sum(math.exp(score.logprob) for score in llm.score(prompt, starts))
    for seed in range(6):
        reply = llm.complete(prompt, choices=COLOURS, confidence=True, seed=seed, temperature=5)
        expected = odds[reply.value] / sum(odds.values())
        assert reply.confidence == {"": pytest.approx(expected, rel=1e-3)}


def test_a_real_models_enum_agrees_with_the_score_of_whole_values():
    with pl.LLM(SMOLLM, n_ctx=256, **EXACT) as llm:
        schema, question = Literal["red", "green", "blue"], "What colour is a ripe lime?"
        prompt = llm.render(question, schema=schema).tokens + llm.tokenize('"').tokens
        scores = np.exp([each.logprob for each in llm.score(prompt, COLOURS)])
        reply = llm.chat(question, schema=schema, confidence=True, temperature=0)
    assert 0.34 < reply.confidence[""] < 0.99
    assert reply.confidence[""] == pytest.approx(scores.max() / scores.sum(), abs=0.03)


def test_each_leaf_has_a_pointer():
    llm, text = open_llm(QWEN), '{"a/b":[12,{"~":"x,]"}],"empty":[],"kind":"only"}'
    properties = {"a/b": {"type": "array"}, "empty": {"type": "array"}, "kind": {"const": "only"}}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    sampler = says(llm, f"<think>Hm.</think>{text}")
    reply = llm.chat("Hi", schema=schema, tools=[weather], confidence=True, sampler=sampler)
    assert list(reply.confidence) == ["/a~1b/0", "/a~1b/1/~0", "/empty", "/kind"]
    *chosen, forced = reply.confidence.values()
    assert all(0 < chance < 0.9 for chance in chosen) and forced == pytest.approx(1)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        # What ends a number is its own only so far as it ends it.
        ([{"[": 1}, {"1": 0.5, "2": 0.5}, {"]": 0.2, ",": 0.6, "0": 0.2}], {"/0": 0.4}),
        # Whether there is another item is no part of either.
        (
            [{"[": 1}, {"true": 0.9, "false": 0.1}, {",": 0.1, "]": 0.9}, {"null": 1}, {"]": 1}],
            {"/0": 0.9, "/1": 1},
        ),
        # A token that also holds the syntax before a value, and one that stops short of it.
        (
            [{'["': 0.3, "[]": 0.1, "[": 0.6}, {"a": 1}, {'"]': 0.5, '",': 0.25, "b": 0.25}],
            {"/0": 0.5625},
        ),
        ([{"1": 1}, {"": 0.75, "0": 0.25}], {"": 0.75}),
    ],
)
def test_only_the_choices_inside_a_value_count(model, steps, expected):
    vocab = model.vocab
    ids = {piece.decode(errors="replace"): token for token, piece in enumerate(vocab.pieces())}
    ids[""], answer = vocab.eos, Answer(Constraint(), vocab, is_weighed=True)
    for odds in steps:
        row = np.full(len(vocab), -np.inf, np.float32)
        row[[ids[text] for text in odds]] = np.log(list(odds.values()))
        answer.see(row)
        answer.accept(ids[next(iter(odds))])
    assert answer.confidence(is_json=True) == pytest.approx(expected, abs=1e-4)


def test_there_is_none_without_a_whole_answer(llm):
    assert llm.complete("Hi", schema=bool).confidence is None
    assert llm.complete("Hi", regex="a{50}", max_tokens=1, confidence=True).confidence is None
    with pytest.raises(pl.InvalidArgumentError, match="confidence needs a schema"):
        llm.complete("Hi", confidence=True)
