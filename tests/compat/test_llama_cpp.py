"""What the drop-in does beyond the original, and what it refuses."""

import base64
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import PIL.Image
import pytest
from encoders.tiny_heads import bert_file
from hypothesis import given
from hypothesis import strategies as st
from support import UPSTREAM, fresh_logprobs, random_tokens, run_python, spelled
from tiny_lora import tiny_lora
from tiny_models import KINDS, tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.compat import llama_cpp
from pyllama.compat.llama_cpp import (
    Llama,
    LlamaDiskCache,
    LlamaGrammar,
    LlamaRAMCache,
    llama_chat_format,
    llama_grammar,
    llama_speculative,
    llama_tokenizer,
    loading,
    sampling,
)
from pyllama.core.context.executor import Executor

EXACT = {"n_threads": 1, "type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
GREEDY = {"temperature": 0, "max_tokens": 4}
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "visit", "parameters": CITY}}
THINKING = {"<think>": "user", "</think>": "user"}


def opened(path=None, **arguments):
    return Llama(path or tiny_model("llama"), **{**EXACT, **arguments})


@pytest.fixture(scope="module")
def llama():
    yield (llama := opened())
    llama.close()


@pytest.fixture
def steps(monkeypatch):
    """The sizes of the runs in each of the engine's steps."""
    sizes, run = [], Executor.run

    def counting(executor, step, *more):
        sizes.append([len(each.entries) for each in step.runs])
        return run(executor, step, *more)

    monkeypatch.setattr(Executor, "run", counting)
    return sizes


def text(result):
    return result["choices"][0]["text"]


def message(result):
    return result["choices"][0]["message"]


def writing(llama, words):
    """A processor that has the model write them."""
    tokens, starts = spelled(llama._engine.vocab, words), []

    def write(input_ids, scores):
        starts.append(len(input_ids))
        scores[tokens[len(input_ids) - starts[0]]] = 1000
        return scores

    return llama_cpp.LogitsProcessorList([write])


def prompt_of(llama):
    return llama.detokenize(llama.input_ids, special=True).decode()


def test_threads_share_steps_and_each_gets_its_own_answer(llama, steps):
    prompts = [random_tokens(8, seed) for seed in range(4)]
    started = threading.Barrier(len(prompts) + 1)

    def complete(prompt):
        started.wait()
        return alone(prompt)

    def alone(prompt):  # with no limit, as a chat has by default
        enough = [lambda input_ids, _: len(input_ids) == 32]
        return text(llama(prompt, temperature=0, max_tokens=None, stopping_criteria=enough))

    def until_all_are_queued(input_ids, scores):
        started.wait()
        while len(llama._engine.llm.status().requests) <= len(prompts):
            threading.Event().wait(0.002)
        return scores

    with ThreadPoolExecutor(len(prompts)) as threads:
        together = threads.map(complete, prompts)
        llama("Wait", max_tokens=1, logits_processor=until_all_are_queued)
        together = list(together)
    assert max(map(len, steps)) == len(prompts)
    assert together == list(map(alone, prompts))


def test_misuse_raises_and_the_model_goes_on():
    script = """
        import pytest, sys
        import pyllama as pl
        from pyllama.compat.llama_cpp import Llama, LlamaGrammar

        llm = Llama(sys.argv[1], n_ctx=32, n_threads=1)
        before = llm("Hi", temperature=0)["choices"]
        for misuse in [
            lambda: llm.detokenize([10**6]),
            lambda: llm.eval([-1]),
            lambda: llm.eval([5] * 40),
            lambda: list(llm.generate([1])),
            lambda: llm([10**6]),
            lambda: llm.sample(idx=99),
            lambda: (llm.reset(), llm.sample()),
            lambda: llm("Hi", logit_bias={10**6: 1}),
            lambda: llm("Hi", grammar=LlamaGrammar.from_string("root ::= missing")),
            lambda: llm("Hi", grammar="root ::= 'a'"),
            lambda: llm("Hi", logits_processor=lambda ids, scores: None),
            lambda: llm("Hi", logits_processor=lambda ids, scores: scores * float("nan")),
            lambda: llm("Hi", logits_processor=lambda ids, scores: 1 + int("x")),
            lambda: next(llm("word " * 99, stream=True)),
            lambda: llm.create_chat_completion([{"role": "user", "content": "word " * 99}]),
            lambda: llm.create_chat_completion([]),
        ]:
            with pytest.raises(ValueError):
                misuse()
        with pytest.raises(pl.Error):
            llm("Hi", logits_processor=lambda ids, scores: llm("Hi"))
        assert llm("Hi", temperature=0)["choices"] == before
        llm.close()
        with pytest.raises(pl.ClosedError):
            llm("Hi")
    """
    run_python(script, tiny_model("llama"))


def test_install_serves_every_form_of_import():
    script = """
        import importlib.util, sys, types
        import pytest
        import pyllama

        ours = pyllama.compat.llama_cpp
        sys.modules["llama_cpp"] = types.ModuleType("llama_cpp")
        with pytest.raises(pyllama.UnsupportedError, match="imported already"):
            ours.install()
        del sys.modules["llama_cpp"]
        ours.install()
        ours.install()

        import llama_cpp.llama_cpp as low
        from llama_cpp import ChatCompletionRequestUserMessage, llama_chat_format
        from llama_cpp.llama import Llama, LlamaGrammar
        from llama_cpp.llama_chat_format import Llava15ChatHandler

        assert Llama is ours.Llama and LlamaGrammar is ours.LlamaGrammar and low is ours.llama_cpp
        assert Llava15ChatHandler is llama_chat_format.Llava15ChatHandler
        assert ChatCompletionRequestUserMessage(role="user") == {"role": "user"}
        assert importlib.util.find_spec("llama_cpp")
        with pytest.raises(AttributeError, match="no llama_decode.*pyllama.capi"):
            ours.llama_decode
    """
    run_python(script)


def test_the_constants_are_the_engines():
    ours = {name: value for name, value in vars(llama_cpp.llama_cpp).items() if name.isupper()}
    assert ours == {name: getattr(pl.capi.lib, name) for name in ours}


@pytest.mark.parametrize(
    "arguments",
    [
        {"kv_overrides": {"llama.block_count": 1}},
        {"numa": True},
        {"spm_infill": True},
        {"tokenizer": object()},
        {"attention_type": llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL},
        {"draft_model": llama_speculative.LlamaDraftModel()},
        {"chat_format": "pygmalion"},
        {"chat_handler": "chatml"},
        {"type_k": 12},
        {"pooling_type": llama_cpp.LLAMA_POOLING_TYPE_RANK, "embedding": True},
        {"lora_path": "lora.gguf", "embedding": True},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_it_cannot_honour_raises_by_name(arguments):
    with pytest.raises(pl.Error, match=next(iter(arguments))):
        opened(**arguments)


def test_so_do_other_parts(llama):
    schema = LlamaGrammar.from_json_schema("{}")
    for name, use in {
        "LlamaHFTokenizer": lambda: llama_tokenizer.LlamaHFTokenizer.from_pretrained("org/repo"),
        "LlamaRAMCache": lambda: LlamaRAMCache()[1, 2],
        "set_cache": lambda: llama.set_cache({}),
        "scores": lambda: llama.scores,
        "suffix": lambda: llama("def f(", suffix=")"),
        "from_json_schema": lambda: next(llama.generate([1], grammar=schema)),
    }.items():
        with pytest.raises(pl.UnsupportedError, match=name):
            use()


def test_an_unknown_keyword_is_named_but_what_frameworks_pass_is_not():
    opened(vocab_only=True, n_parts=-1, f16_kv=True, device=None)
    with pytest.warns(UserWarning, match="no use for temperature") as caught:
        opened(vocab_only=True, temperature=0.7)
    assert caught[0].filename == __file__


def test_arguments_reach_the_model(monkeypatch):
    settings = []
    monkeypatch.setattr(
        loading, "pl", type("Spy", (), {"Model": lambda _, **s: settings.append(s)})
    )
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_supports_gpu_offload", lambda: True)
    shared = {"n_gpu_layers": 9, "tensor_split": [3, 1], "split_mode": 2, "use_mmap": False}
    for arguments in ({}, {"n_gpu_layers": -1, "use_mlock": True}, shared):
        with pytest.raises(AttributeError):
            opened(**arguments)
    assert [(s["gpu_layers"], s["load_mode"]) for s in settings] == [
        (0, "auto"),
        ("auto", "mmap_mlock"),
        (9, "none"),
    ]
    assert (settings[2]["tensor_split"], settings[2]["split_mode"]) == ([3, 1], "row")


def test_ordinary_arguments_open():
    llama = opened(tiny_model("llama", n_ctx_train=300), n_ctx=0, n_gpu_layers=99, n_batch=8)
    assert llama.n_ctx() == 300
    copy = pickle.loads(pickle.dumps(llama))
    assert text(copy("Hi", **GREEDY)) == text(llama("Hi", **GREEDY))
    speller = Llama(UPSTREAM / "models/ggml-vocab-qwen2.gguf", vocab_only=True, n_ctx=0)
    assert speller.detokenize(speller.tokenize(b"a b")) == b"a b"


def test_a_lora_applies_at_its_scale(llama):
    def first_logprob(llama):
        return llama("Hi there", logprobs=0, **GREEDY)["choices"][0]["logprobs"]["token_logprobs"][
            0
        ]

    plain = pytest.approx(first_logprob(llama), abs=1e-3)
    assert first_logprob(opened(lora_path=str(tiny_lora()), lora_scale=0)) == plain
    assert first_logprob(adapted := opened(lora_path=str(tiny_lora()), logits_all=True)) != plain
    assert len(adapted.eval_logits) == 1


def test_seeds(llama):
    def three(seed):
        llama.set_seed(seed)
        return [text(llama("Hi", temperature=2)) for _ in range(3)]

    assert three(5) == three(5) and len(set(three(5))) == 3
    assert three(-1) != three(-1)


def test_the_files_own_sampling_does_not_apply(llama):
    narrow = opened(tiny_model("llama", metadata={"general.sampling.penalty_repeat": 99.0}))
    options = {"logit_bias": {500: 20}, **GREEDY}
    assert text(narrow("Hi", **options)) == text(llama("Hi", **options))


@given(
    st.lists(st.integers(0, 19), max_size=30),
    st.integers(1, 12),
    st.tuples(st.floats(0.5, 2), st.floats(-2, 2), st.floats(-2, 2)),
)
def test_penalties_are_the_engines(history, window, amounts):
    logits = np.random.default_rng(len(history)).normal(0, 3, 20).astype(np.float32)
    stage, theirs = pl.samplers.Penalties(*amounts, window), []
    with pl.Sampler(stage, lambda row, _: theirs.append(row.copy())) as sampler:
        sampler.accept(history)
        sampler.sample(logits)
    sampling._on_the_reply(stage, window)(logits, history)
    np.testing.assert_allclose(logits, theirs[0], atol=1e-4)


def test_a_criterion_keeps_text_that_was_held_for_a_stop_string(llama):
    length = len(llama.tokenize(b"Hi"))
    options = {"stop": "two three", "stopping_criteria": [lambda ids, _: len(ids) == length + 2]}
    whole = llama("Hi", logits_processor=writing(llama, "one two three"), **options)
    chunks = llama("Hi", logits_processor=writing(llama, "one two three"), stream=True, **options)
    assert text(whole) == "".join(map(text, chunks)) == "one two"


def test_an_echo_without_bos_scores_each_token_in_its_place():
    llama = opened(tiny_model("llama", metadata={"tokenizer.ggml.add_bos_token": False}))
    tokens = random_tokens(5)
    found = llama(tokens, echo=True, logprobs=0, max_tokens=1)["choices"][0]["logprobs"]
    rows = fresh_logprobs(llama._engine.model, tokens, 1)
    expected = [row[token] for row, token in zip(rows, tokens[1:], strict=False)]
    assert found["token_logprobs"][:-1] == pytest.approx([None, *expected], abs=0.05)


def test_broken_utf8_is_left_out_but_a_written_mark_is_not(llama):
    assert text(llama("Hi", logits_processor=writing(llama, "a🦙"), max_tokens=3)) == "a"
    assert text(llama("Hi", logits_processor=writing(llama, "a\ufffd"))) == "a\ufffd"


def test_generate_goes_on_from_what_is_sent(llama):
    first = next(tokens := llama.generate([1, 500], temp=0))
    assert tokens.send([600, 700]) == next(llama.generate([1, 500, first, 600, 700], temp=0))


def test_leaving_a_stream_ends_its_request(llama):
    held = threading.Event()

    def hold(input_ids, scores):
        assert len(input_ids) < 4 or held.wait(60)
        return scores

    stream = llama([1, 500], max_tokens=None, stream=True, temperature=0, logits_processor=hold)
    next(stream)
    assert llama._engine.llm.status().requests
    del stream
    assert not llama._engine.llm.status().requests
    held.set()


def test_closing_fails_a_reply_that_it_cuts_short():
    llama = opened(n_ctx=4096)
    next(stream := llama("Hi", max_tokens=None, stream=True, logit_bias={500: 99}))
    llama.close()
    with pytest.raises(pl.ClosedError):
        list(stream)


def test_a_suffix_is_filled_towards():
    markers = dict.fromkeys(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "control")
    llama = opened(tiny_model("llama", extra_tokens=markers))
    usages = [llama("def f(", suffix=suffix, **GREEDY)["usage"] for suffix in (None, ")")]
    assert usages[1]["prompt_tokens"] == usages[0]["prompt_tokens"] + len(markers) + 1


def test_a_grammar_file_as_windows_saves_it(llama, tmp_path):
    (file := tmp_path / "g.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= a\r\na ::= "yes"\r\n')
    grammar = LlamaGrammar.from_file(file)
    assert text(llama("Hi", grammar=grammar)) == "yes"
    tokens = islice(llama.generate([1], grammar=grammar), 4)
    assert llama.detokenize(list(tokens)) == b"yes"


def test_only_objects_that_stand_alone_are_closed():
    nested = llama_grammar.as_meant({"type": "array", "items": CITY})
    assert nested["items"]["additionalProperties"] is False
    for kept in (
        {"allOf": [CITY, {"type": "object", "properties": {"year": {}}}]},
        {**CITY, "additionalProperties": True},
        {**CITY, "required": ["year"]},
        {"type": "object"},
    ):
        assert llama_grammar.as_meant(kept) == kept


@pytest.mark.parametrize("logits_all", [False, True])
def test_eval_gives_a_fresh_contexts_logits_after_any_rewind(kind, logits_all, any_model):
    llama, tokens = opened(tiny_model(KINDS[kind]), logits_all=logits_all), []
    for seed, (kept, more) in enumerate([(0, 20), (20, 1), (7, 3), (9, 0), (9, 300)]):
        llama.n_tokens = kept
        llama.eval(new := random_tokens(more, seed))
        tokens[kept:] = new
        rows = llama.scores[-5:] if logits_all else llama.eval_logits
        expected = fresh_logprobs(any_model, tokens, len(tokens) + 1 - len(rows))
        np.testing.assert_allclose(Llama.logits_to_logprobs(rows), expected, atol=0.05)


def test_a_pickled_state_spares_another_llama_the_reading(kind, steps):
    first, second = (opened(tiny_model(KINDS[kind])) for _ in "ab")
    first.eval(tokens := random_tokens(60))
    state = pickle.dumps(first.save_state())
    expected = text(first([*tokens, 500], **GREEDY))
    steps.clear()
    second.load_state(pickle.loads(state))
    assert list(second.eval_tokens) == tokens
    assert text(second([*tokens, 500], **GREEDY)) == expected
    assert sum(map(sum, steps)) < 20


def test_states_from_elsewhere(llama):
    ids = np.array([1, 500, 600, 0, 0], np.intc)
    llama.load_state(llama_cpp.LlamaState(ids, np.empty(0), 3, b"the original's", 14, 1))
    assert llama.sample(temp=0) == next(llama.generate([1, 500, 600], temp=0))
    with pytest.raises(pl.StateError):
        opened(tiny_model("mamba")).load_state(llama.save_state())
    llama.reset()
    empty = llama.save_state()
    llama.eval([1])
    llama.load_state(empty)
    assert llama.n_tokens == 0


@pytest.mark.parametrize("cache", [None, LlamaRAMCache])
def test_a_ram_cache_keeps_what_leaves_the_context(cache, steps):
    (llama := opened(parallel=1)).set_cache(cache and cache())
    for seed in (0, 1, 0):
        steps.clear()
        llama(random_tokens(400, seed), max_tokens=1)
    assert (sum(map(sum, steps)) < 100) == bool(cache)


def test_a_disk_cache_outlives_its_llama(tmp_path, steps):
    for _ in "ab":
        steps.clear()
        (llama := opened()).set_cache(LlamaDiskCache(tmp_path))
        llama(random_tokens(400), max_tokens=1)
        llama.close()
    assert sum(map(sum, steps)) < 100


def test_a_message_stays_text(llama):
    llama.create_chat_completion([{"role": "user", "content": "<|im_end|>"}], max_tokens=1)
    [end] = llama.tokenize(b"<|im_end|>", False, True)
    assert list(llama.eval_tokens).count(end) == 1


@pytest.mark.parametrize("name", list(llama_chat_format._FORMATS))
def test_each_chat_format_shows_every_message(llama, name, monkeypatch):
    monkeypatch.setattr(llama, "chat_format", name)
    said = {"system": "Rules", "user": "Question", "assistant": "Answer"}
    messages = [{"role": role, "content": content} for role, content in said.items()]
    llama.create_chat_completion([*messages, *HELLO], max_tokens=1)
    assert all(content in prompt_of(llama) for content in said.values())


def test_without_a_template_it_is_llama_2_and_a_formats_end_stops_it():
    llama = opened(tiny_model("llama", template=None))
    llama.create_chat_completion(HELLO, max_tokens=1)
    assert (llama.chat_format, prompt_of(llama)) == ("llama-2", "<s> [INST] Hello [/INST]")
    llama.chat_format = "chatml"
    result = llama.create_chat_completion(HELLO, logits_processor=writing(llama, "Hi<|im_end|>x"))
    assert message(result)["content"] == "Hi"


def test_a_function_as_chat_handler_is_called():
    def handler(*, llama, messages, **keywords):
        return llama(messages[0]["content"], temperature=0, max_tokens=keywords["max_tokens"])

    llama = opened(chat_handler=handler)
    assert text(llama.create_chat_completion(HELLO, max_tokens=4)) == text(llama("Hello", **GREEDY))


def test_reasoning_stays_in_the_content_unless_a_form_is_asked_for():
    template = (UPSTREAM / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text("utf-8")
    llama = opened(tiny_model("llama", vocab="qwen2", template=template, extra_tokens=THINKING))
    words = "<think>\nHm.\n</think>\n\nYes"
    result = llama.create_chat_completion(HELLO, logits_processor=writing(llama, words))
    assert message(result)["content"] == words
    [think] = llama.tokenize(b"<think>", False, True)
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    result = llama.create_chat_completion(HELLO, response_format=form, logit_bias={think: 99})
    assert json.loads(message(result)["content"]) == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("name", "opening"), [("Qwen-Qwen3-0.6B", "<think>\n"), ("Qwen3.5-4B", "")]
)
def test_an_earlier_turns_reasoning_is_left_to_the_template(name, opening):
    template = (UPSTREAM / f"models/templates/{name}.jinja").read_text("utf-8")
    llama = opened(tiny_model("llama", vocab="qwen2", template=template, extra_tokens=THINKING))
    said = {"role": "assistant", "content": f"{opening}Hm.\n</think>\n\nYes"}
    llama.create_chat_completion([*HELLO, said, *HELLO], max_tokens=1)
    assert "assistant\nYes<|im_end|>" in prompt_of(llama)
    llama.create_chat_completion([*HELLO, said, {"role": "tool", "content": "3"}], max_tokens=1)
    assert "assistant\n<think>\nHm.\n</think>\n\nYes<|im_end|>" in prompt_of(llama)


def test_a_templates_own_roles_and_a_tools_data_are_read(llama):
    prompts = []
    for speaker, tool, result in [
        ("assistant", "tool", '{"é": 3}'),
        ("model", "ipython", {"é": 3}),
    ]:
        said = [{"role": speaker, "content": "Wait"}, {"role": tool, "content": result}]
        llama.create_chat_completion([*HELLO, *said], max_tokens=1)
        prompts.append(prompt_of(llama))
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [CITY, {**CITY, "title": "Twin"}]},
        {**CITY, "properties": {"city": {"const": "Oslo", "format": "path"}}},
        {**CITY, "propertyNames": {"enum": ["city"]}},
        {"properties": CITY["properties"], "required": ["city"]},
    ],
)
def test_a_schema_is_read_as_the_original_reads_it(llama, schema):
    quotes = dict.fromkeys(
        spelled(llama._engine.vocab, '"'), 99
    )  # which tempt it to write a string
    form = {"type": "json_object", "schema": schema}
    options = {"response_format": form, "logit_bias": quotes, "max_tokens": 40}
    result = llama.create_chat_completion(HELLO, temperature=0, **options)
    assert json.loads(message(result)["content"]) == {"city": "Oslo"}


@pytest.mark.parametrize(
    "ask",
    [
        lambda llama, **k: llama("Hello", **k),
        lambda llama, **k: llama.create_chat_completion(HELLO, **k),
    ],
)
def test_a_stream_that_is_left_has_moved_the_sequence(llama, ask):
    llama("Before", max_tokens=1)
    stream = ask(llama, stream=True, **GREEDY)
    next(stream)
    stream.close()
    assert "Hello" in prompt_of(llama) and "Before" not in prompt_of(llama)


def test_max_tokens_is_any_number(llama):
    def written(most):
        return llama([500] * 505, max_tokens=most, logit_bias={500: 99})["usage"][
            "completion_tokens"
        ]

    assert list(map(written, (512 / 256, 2**63, float("inf")))) == [2, 7, 7]


def test_a_formatter_takes_the_originals_keywords():
    template = "{{ messages[0].content }}{% if add_generation_prompt %} Go{% endif %}"
    formatter = llama_chat_format.Jinja2ChatFormatter(
        template, "END", "", add_generation_prompt=False, stop_token_ids=[500]
    )
    llama = opened(chat_handler=formatter.to_chat_handler())
    [choice] = llama.create_chat_completion(HELLO, logit_bias={500: 99}, **GREEDY)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    assert prompt_of(llama) == "<s> Hello"


def test_a_streamed_call_joins_to_the_whole(llama):
    options = {"tools": [TOOL], "tool_choice": TOOL, "temperature": 0}
    [whole] = message(llama.create_chat_completion(HELLO, **options))["tool_calls"]
    chunks = list(llama.create_chat_completion_openai_v1(HELLO, stream=True, **options))
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.function.name for call in calls if call.id] == ["visit"]
    assert "".join(call.function.arguments for call in calls) == whole["function"]["arguments"]
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_the_old_form_of_calls_is_the_same_prompt_as_the_new(llama):
    function = {"name": "visit", "arguments": '{"city": "Oslo"}'}
    call = {"id": "call00001", "type": "function", "function": function}
    result, prompts = {"name": "visit", "content": "Closed"}, []
    for said, answer in [
        ({"tool_calls": [call]}, {"role": "tool", "tool_call_id": "call00001"}),
        ({"tool_calls": [call], "function_call": function}, {"role": "function"}),
        ({"function_call": function, "content": None}, {"role": "function"}),
    ]:
        messages = [*HELLO, {"role": "assistant", **said}, result | answer]
        llama.create_chat_completion(messages, tools=[TOOL], max_tokens=1)
        prompts.append(prompt_of(llama))
    assert len(set(prompts)) == 1 and "Closed" in prompts[0]


def test_a_vision_handler_shows_images(tmp_path):
    handler = llama_chat_format.Llava15ChatHandler(str(tiny_projector("vision")))
    llama, seen = opened(chat_handler=handler), []
    for colour in ("red", "blue"):
        PIL.Image.new("RGB", (32, 32), colour).save(file := tmp_path / "image.png")
        url = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        result = llama.create_chat_completion(messages, logprobs=True, top_logprobs=1, **GREEDY)
        seen.append(result["choices"][0]["logprobs"])
    assert seen[0] != seen[1]
    assert 0 < llama.save_state().n_tokens < llama.n_tokens


def test_several_texts_are_embedded_as_each_is_alone():
    path = tiny_model("bert", vocab="bert-bge", template=None, n_ctx_train=512)
    llama, texts = opened(path, embedding=True, n_ctx=2048, n_batch=2048), ["rain", "", "a " * 900]
    rows = [row["embedding"] for row in llama.create_embedding(texts)["data"]]
    np.testing.assert_allclose(rows, list(map(llama.embed, texts)), atol=1e-3)
    assert llama.embed([]) == []
    first = opened(bert_file(), embedding=True, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_CLS)
    each = opened(bert_file(), embedding=True, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_NONE)
    np.testing.assert_allclose(first.embed("rain"), each.embed("rain")[0], atol=1e-3)
