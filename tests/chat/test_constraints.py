import dataclasses
import enum
import re
import subprocess
import sys
import typing
import uuid
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from chat.formats import FORMATS, QWEN, open_llm, says
from support import EXACT, TESTS, TOLERANCE, UPSTREAM, error_from_fresh, run_python
from tiny_models import tiny_model

import pyllama as pl
from pyllama import samplers
from pyllama.core.sampling.picker import Picker
from pyllama.core.text.grammar import Reach
from pyllama.runtime.constraints import guidance

_UUID4 = "0a1b2c3d-0000-4000-8000-00000000000f"
Rating = Annotated[int, pydantic.Field(ge=1, le=5)]


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Rating


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tag: Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}-\d$")]


class Owner(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    mood: Mood
    friend: "Owner | None"


@dataclasses.dataclass
class Review:
    a_long_and_forced_name: Rating
    another_long_name: bool


class Inner(typing.TypedDict):
    stars: Rating


class Outer(typing.TypedDict):
    inner: Inner | None
    pair: Annotated[list[Inner], pydantic.Field(min_length=2, max_length=2)]


def test_values_are_validated_objects_of_the_type(llm):
    owners = [llm.chat("Hi", schema=Owner, seed=seed, temperature=5).value for seed in range(12)]
    assert {type(owner.pet) for owner in owners} == {Cat, Dog}
    assert {type(owner.friend) for owner in owners} == {Owner, type(None)}
    reviews = llm.complete_many(list("abcdefgh"), schema=Review, temperature=5, seed=1)
    assert {reply.value.a_long_and_forced_name for reply in reviews} <= {1, 2, 3, 4, 5}
    assert re.fullmatch(r'{"a_long_and_forced_name":\d,"another_long_name":\w+}', reviews[0].text)
    assert [set(item) for item in llm.chat("Hi", schema=Outer).value["pair"]] == [{"stars"}] * 2
    assert llm.chat("Hi", schema={"type": "integer", "minimum": 7, "maximum": 7}).value == 7
    assert llm.chat("Hi", max_tokens=1).value is None


def test_type_checkers_know_the_value(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "use.py").write_text(
        "import pyllama as pl\nllm = pl.LLM('m')\n"
        "reveal_type(llm.chat('a', schema=float).value)\n"
        "reveal_type(llm.stream_complete('a', schema=list[int]).result().value)\n"
        "reveal_type(llm.conversation().send('a', schema=bytes).value)\n"
        "reply = llm.chat('a', schema={})\nreveal_type(reply.value)\n"
    )
    result = subprocess.run(
        [sys.executable, "-m", "mypy", script], cwd=TESTS.parent, capture_output=True, text=True
    )
    types = re.findall(r'type is "(.*)"', result.stdout.replace("builtins.", ""))
    assert (types, result.returncode) == (["float", "list[int]", "bytes", "Any"], 0), result.stdout


def test_a_reply_cut_short_has_no_value(llm):
    for options in ({"max_tokens": 2}, {"stop": "3"}):
        reply = llm.complete("Hi", schema={"const": 12345}, **options)
        assert reply.text == "12"
        with pytest.raises(pl.OutputError, match="cut short"):
            _ = reply.value
    assert llm.complete("Hi", schema={"const": 12345}, max_tokens=5).value == 12345


def test_a_validator_of_the_types_own_is_heeded(llm):
    class Never(pydantic.BaseModel):
        flag: Annotated[bool, pydantic.AfterValidator(lambda flag: int("no"))]

    with pytest.raises(pl.OutputError, match="flag"):
        _ = llm.chat("Hi", schema=Never).value


def test_regex_and_choices(llm):
    choices = ["yes", "yes sir", 'ż"🦙\\', "<|im_end|>"]
    replies = [
        llm.complete("Hi", choices=choices, seed=seed, temperature=50, top_k=0, top_p=1, min_p=0)
        for seed in range(60)
    ]
    assert {reply.value for reply in replies} == set(choices)
    assert (
        not {token for reply in replies for token in reply.tokens} & llm.model.vocab.control_tokens
    )
    for seed in range(5):
        assert re.fullmatch(
            r"\d{3}-[a-f]{2,4}", llm.complete("Hi", regex=r"[0-9]{3}-[a-f]{2,4}", seed=seed).value
        )


@pytest.mark.parametrize(
    "text",
    ["".join(map(chr, range(0xA1))), "a▁b ▁", "\u2028\ufeff\uffff"],
    ids=["low", "▁", "high"],
)
def test_a_choice_may_hold_any_character(llm, text):
    assert llm.complete("Hi", choices=[text]).value == text


@pytest.mark.slow  # its vocabulary has 250,000 tokens
def test_forced_text_survives_a_tokenizer_that_normalizes():
    path = tiny_model("llama", vocab="nomic-bert-moe", template=None)
    with pl.LLM(path, n_ctx=64, **EXACT) as llm:
        assert llm.complete("Hi", choices=["yes  it is"]).value == "yes  it is"
        assert llm.complete("Hi", schema={"const": {"a": "b"}}).value == {"a": "b"}
        with pytest.raises(pl.InvalidArgumentError, match="none of the model's tokens"):
            llm.complete("Hi", choices=["two\nlines"])


def test_ctrl_c_while_llguidance_tokenizes_stays_ctrl_c(llm, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    llm.complete([1], choices=["known"])
    with monkeypatch.context() as patch:
        patch.setattr(pl.Vocab, "encode", interrupt)
        for choice in ("known", "new"):
            with pytest.raises(KeyboardInterrupt):
                llm.complete([1], choices=[choice])
    assert llm.complete([1], choices=["new"]).value == "new"


@pytest.mark.parametrize("option", [{"choices": ["a", "b"]}, {"grammar": 'root ::= "a" | "b"'}])
def test_nothing_lets_a_forbidden_token_back_in(llm, option):
    def insist(logits, history):
        logits[999] = 1e6

    assert (
        llm.complete("Hi", sampler=insist, logit_bias={998: 1e6}, ignore_eos=True, **option).value
        in "ab"
    )


def test_forced_tokens_are_read_as_a_block_and_not_sampled(any_model, monkeypatch):
    sampled, choose = [], Picker.choose
    monkeypatch.setattr(Picker, "choose", lambda *given: sampled.append(1) or choose(*given))
    with pl.LLM(any_model, **EXACT) as llm:
        prompt = llm.render("Hi").tokens
        plain = llm.complete(prompt, schema=Review, temperature=0)
        assert len(sampled) <= 6 < 20 <= len(plain.tokens) == plain.usage.completion_tokens
        assert plain.tokens[:8] == llm._runner.renderer().tokenizer.spell(plain.text)[:8]

        chunks = list(
            stream := llm.stream_complete(prompt, schema=Review, temperature=0, logprobs=2)
        )
        assert [entry.token for chunk in chunks for entry in chunk.logprobs] == plain.tokens
        assert error_from_fresh(any_model, prompt, stream.result()) < TOLERANCE

        for logprobs in (None, 1):
            options = {"schema": Review, "temperature": 0, "logprobs": logprobs}
            for limit in (0, 1, 4, len(plain.tokens) - 1):
                reply = llm.complete(prompt, max_tokens=limit, **options)
                assert (reply.tokens, reply.finish_reason) == (plain.tokens[:limit], "length")
            reply = llm.complete(prompt, stop="forced", **options)
            assert (reply.text, reply.finish_reason) == ('{"a_long_and_', "stop")
            assert len(reply.tokens) < 12


def test_a_schema_used_before_is_not_compiled_again(model, monkeypatch):
    compiled, original = [], guidance._compile
    monkeypatch.setattr(guidance, "_compile", lambda *given: compiled.append(1) or original(*given))
    with pl.LLM(model, **EXACT) as llm:
        for _ in range(3):
            llm.chat("Hi", schema=Review)
            llm.chat("Hi", schema={"enum": [1, 2]})
    assert len(compiled) == 2


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {"type": "string", "pattern": "(a"}}, r"\(a.* not a .regex"),
        ({"schema": {"type": "array", "contains": {}}}, "contains"),
        ({"schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "[Uu]nsatisfiable"),
        ({"schema": {"type": "strin"}}, "not a valid JSON Schema"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": nested(70)}, "64 deep"),
        ({"schema": {"description": "x" * 10**6}}, "limit is"),
        ({"schema": "json"}, "a type"),
        ({"schema": re.Scanner}, "no JSON Schema"),
        ({"schema": {"enum": [1, 2**53 + 1]}}, "9007199254740993 is beyond"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "none of the model's tokens"),
        ({"choices": "yes"}, "list"),
        ({"choices": []}, "empty"),
        ({"choices": ["a"], "regex": "a"}, "together"),
        ({"grammar": 'root ::= "a'}, "end of input"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'start ::= "a"'}, "root"),
        ({"grammar": 'root ::= root "a"'}, "left recursion"),
        ({"grammar": " "}, "blank"),
        ({"grammar": "#" * 2**21}, "limit is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_raises_before_generation(llm, options, cause):
    with pytest.raises(pl.InvalidArgumentError, match=cause):
        llm.stream_complete("Hi", **options)


def test_gbnf(llm):
    grammar = '\ufeffroot ::= word ("," word){2}\r\nword ::= [a-cż]{1,3}\r\n'
    for seed in range(5):
        assert re.fullmatch(
            r"[a-cż]{1,3}(,[a-cż]{1,3}){2}", llm.complete("Hi", grammar=grammar, seed=seed).value
        )
    for path in (UPSTREAM / "grammars").glob("*.gbnf"):
        reply = llm.complete("Hi", grammar=path.read_text("utf-8"), max_tokens=4, ignore_eos=True)
        assert reply.tokens, path.name


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {}, {"repeat_penalty": 0.3, "logit_bias": {700: 9}}]
)
def test_testing_only_the_likeliest_tokens_changes_nothing(llm, monkeypatch, options):
    def tokens():
        return llm.complete(
            "Hi", grammar="root ::= [a-m ]{200}", max_tokens=20, seed=1, **options
        ).tokens

    quick = tokens()
    monkeypatch.setattr(Picker, "_reach", lambda *_: Reach())
    assert quick == tokens()


def test_a_grammar_as_a_stage_of_a_sampler(model):
    vocab, row = model.vocab, np.zeros(len(model.vocab))
    sampler = pl.Sampler(
        samplers.Grammar(vocab, 'root ::= "(a" [0-9] ")"', triggers=["(a"]), seed=1
    )
    sampler.accept(vocab.encode("Free text (a", add_special=False))
    with pytest.raises(pl.InvalidArgumentError, match="does not allow"):
        sampler.accept(vocab.eos)
    assert re.fullmatch(r"\d\)", vocab.decode([sampler.sample(row), sampler.sample(row)]))
    assert sampler.sample(row) in vocab.end_tokens


def test_no_grammar_or_schema_kills_or_hangs_the_process():
    script = r"""
        import random, sys
        import pyllama as pl

        llm = pl.LLM(sys.argv[1], threads=1, n_ctx=256)
        doubling = "".join(f'a{i} ::= a{i + 1} "x" | a{i + 1} "y"\n' for i in range(40))

        def chain(length, depth):
            link = lambda i, d: {"items": link(i, d - 1)} if d else {"$ref": f"#/$defs/d{i + 1}"}
            links = {f"d{i}": link(i, depth) for i in range(length)}
            return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}

        hostile = [
            {"grammar": 'root ::= "x" a\na ::= b a\nb ::= c\nc ::= ""'},
            {"grammar": 'root ::= b root "x" | "y"\nb ::= c\nc ::= ""'},
            {"grammar": f'root ::= a0\n{doubling}a40 ::= "z"'},
            {"grammar": 'root ::= [^xy] root "x" | [^xy] root "y" | [^xy] root "z"'},
            {"grammar": "root ::= " + "(" * 100000 + '"a"' + ")" * 100000},
            {"grammar": "root ::= <[99999999]>"},
            {"regex": "(" * 50000 + ")" * 50000},
            {"schema": chain(5000, 0)},
            {"schema": chain(100, 50)},
            {"schema": chain(19, 50)},
            {"schema": chain(499, 0)},
            {"schema": {"$ref": "#"}},
        ]
        r = random.Random(0)
        atoms = '"a" "" root b c [^a] . (b|c) b* c? | <[2]> !<[5]> []'.split()
        rule = lambda name: f"{name} ::= {' '.join(r.choices(atoms, k=3))}"
        rules = lambda: "\n".join(map(rule, ("root", "b", "c")))
        outcomes = ""
        for options in [*hostile, *({"grammar": rules()} for _ in range(30))]:
            try:
                llm.complete("Hi", max_tokens=6, seed=0, temperature=0, **options)
                outcomes += "."
            except pl.InvalidArgumentError:
                outcomes += "E"
        print(outcomes, len(llm.complete("Hi", max_tokens=2).tokens))
    """
    outcomes, afterwards = run_python(script, tiny_model("llama"), timeout=250).split()
    assert outcomes.startswith("E" * 9)
    assert ("." in outcomes, afterwards) == (True, "2")


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Annotated[float, pydantic.Field(multiple_of=0.01)], "0.07", 0.07),
        (set[str], '["a","a"]', {"a"}),
        (dict[Mood, bool], '{"sad":true}', {Mood.SAD: True}),
        (Path, '"a/b"', Path("a/b")),
        (pydantic.UUID4, f'"{_UUID4}"', uuid.UUID(_UUID4)),
    ],
)
def test_everyday_types_give_their_values(kind, text, value):
    llm = open_llm(QWEN)
    assert llm.complete("Hi", schema=kind, sampler=says(llm, text)).value == value


@pytest.mark.parametrize("family", ["qwen3", "glm", "ministral", "deepseek", "gpt-oss"])
@pytest.mark.parametrize("thinking", [False, 2])
def test_a_value_is_exactly_what_the_constraint_allowed(family, thinking):
    llm = open_llm(FORMATS[family].template)
    assert llm.chat("Hi", choices=["  a b\n"], thinking=thinking, seed=0).value == "  a b\n"


def test_integer_keys_are_enforced():
    kind = Annotated[dict[int, bool], pydantic.Field(min_length=1, max_length=1)]
    llm = open_llm(QWEN)
    quote = {3 + ord('"'): 8.0}  # or the digits would go on and on
    assert len(llm.complete("Hi", schema=kind, seed=0, logit_bias=quote).value) == 1


def test_any_end_token_may_end_a_match_and_none_may_cut_it(llm):
    ends = llm.model.vocab.end_tokens
    assert len(ends) > 1
    for end in ends:
        reply = llm.complete("Hi", regex="[a-z]{3}[0-9]*", logit_bias={end: 100}, logprobs=0)
        assert (len(reply.value), reply.end_logprob.token) == (3, end)
