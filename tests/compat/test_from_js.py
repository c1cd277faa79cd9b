import inspect

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from javascript_surface import COMPLETION, LOAD, MESSAGES, REFUSED
from support import UPSTREAM
from tiny_models import tiny_model

import pyllama as pl
from pyllama.compat import from_js
from pyllama.compat.conversion import TABLES
from pyllama.core.model.settings import TaskSettings

CASES = {"load": LOAD, "completion": COMPLETION}


@pytest.mark.parametrize("kind", CASES)
def test_the_tables_have_the_listed_options_and_no_other(kind):
    assert {name for options, _ in CASES[kind] for name in options} == TABLES[kind].keys()


@pytest.mark.parametrize("kind", CASES)
def test_each_option_converts_or_is_refused_by_name(kind):
    for options, expected in CASES[kind]:
        if expected == REFUSED:
            with pytest.raises(pl.UnsupportedError, match=rf"^{next(iter(options))}\b"):
                from_js(options, kind)
        else:
            assert from_js(options, kind) == expected, options
            assert from_js(dict(reversed(options.items())), kind) == expected, options


def test_each_load_keyword_is_one_that_its_class_takes():
    for options, keywords in (case for case in LOAD if case[1] != REFUSED):
        task = pl.Embedder if options.get("embedding") else pl.LLM
        known = {*inspect.signature(task).parameters, *TaskSettings.__annotations__}
        assert keywords.keys() <= known, options


def test_each_completion_runs(model):
    template = UPSTREAM / "models" / "templates" / "Qwen-Qwen3-0.6B.jinja"
    with pl.LLM(model, n_ctx=256, threads=1, template=template) as llm:
        for options in (options for options, expected in COMPLETION if expected != REFUSED):
            keywords = from_js(options, "completion") | {"max_tokens": 1, "seed": 0}
            if "prompt" in keywords:
                reply = llm.complete(**keywords)
            else:
                reply = llm.chat(**{"messages": MESSAGES, **keywords})
            assert reply.usage.prompt_tokens > 1, options


def test_a_whole_configuration_loads_and_holds():
    keywords = from_js(
        {
            "model": f"file://{tiny_model('llama')}",
            "n_ctx": 32,
            "n_batch": 32,
            "n_parallel": 2,
            "n_threads": 1,
            "n_gpu_layers": 0,
            "use_mlock": False,
            "flash_attn_type": "off",
            "cache_type_k": "f32",
            "n_keep": 4,
            "use_jinja": True,
            "reasoning_budget": 0,
            "seed": 3,
            "chunk_size": 8,
            "lora": None,
        }
    )
    request = from_js({"prompt": "<s>Hi</s>", "n_predict": 40, "ignore_eos": True, "typ_p": 1.0})
    with pl.LLM(**keywords) as llm:
        first, second = (llm.complete(**request, cache=False) for _ in range(2))
    assert (first.tokens, len(first.tokens), first.usage.prompt_tokens) == (second.tokens, 40, 3)


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({}, {}),
        ({"seed": 1}, {"seed": 1}),
        ({"seed": 1, "n_threads": 1}, {"threads": 1, "defaults": {"seed": 1}}),
        ({"seed": 1, "n_ctx": None}, {"defaults": {"seed": 1}}),
        ({"n_predict": 2, "max_tokens": 2}, {"max_tokens": 2}),
    ],
)
def test_the_names_tell_the_kind(options, keywords):
    assert from_js(options) == keywords


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_predikt": 1}, TypeError, "n_predict"),
        ({"speculative": {"nmax": 1}}, TypeError, "speculative.n_max"),
        ({"n_ctx": 8, "top_k": 1}, pl.InvalidArgumentError, "n_ctx is a load option and top_k"),
        ({"n_predict": 1, "max_tokens": 2}, pl.InvalidArgumentError, "n_predict and max_tokens"),
        ({"typ_p": 2}, pl.InvalidArgumentError, "typ_p must be"),
        ({"cpu_mask": "3-1"}, pl.InvalidArgumentError, "cpu_mask"),
        ({"json_schema": "{"}, pl.InvalidArgumentError, "json_schema"),
        ({"grammar_lazy": True}, pl.InvalidArgumentError, "grammar_triggers"),
        ({"prompt": "a", "messages": MESSAGES}, pl.InvalidArgumentError, "messages"),
        ({"prompt": "<__media__>", "media_paths": ["a", "b"]}, pl.InvalidArgumentError, "1 of"),
        ({"media_paths": ["https://example.invalid/a"]}, pl.InvalidArgumentError, "fetches no URL"),
        ({"prompt": "a", "enable_thinking": False}, pl.UnsupportedError, "^enable_thinking"),
        ({"embedding": True, "lora": "a"}, pl.UnsupportedError, "^lora"),
        ([("seed", 1)], pl.InvalidArgumentError, "a dict"),
    ],
)
def test_a_mistake_is_named(options, error, message):
    with pytest.raises(error, match=message):
        from_js(options)


def test_a_mask_has_numbers_and_ranges():
    """Past the table, since a machine with fewer CPUs would refuse it."""
    assert TABLES["load"]["cpu_mask"].convert("0-2, 5,1", {}) == {"cpus": [0, 1, 2, 5]}


def test_a_variant_stands_for_its_backends_devices(monkeypatch):
    gpu = pl.Device("Vulkan0", "", "gpu", "Vulkan", 1, 1)
    monkeypatch.setattr("pyllama.compat.loading.devices", lambda: [gpu])
    assert from_js({"lib_variant": "vulkan"}) == {"devices": ["Vulkan0"]}
    with pytest.raises(pl.BackendError, match="lib_variant='cuda'"):
        from_js({"lib_variant": "cuda"})


JUNK = [True, False, 0, -1, 2.5, float("nan"), 10**40, "", "x", "\ud800", [], [None], [[1]], {}]
JUNK += [[{}], {"type": []}, [{"type": 2, "value": "("}], [{"role": 1, "content": [{"type": []}]}]]


def converts_or_explains(options, kind):
    try:
        assert isinstance(from_js(options, kind), dict)
    except TypeError as error:
        assert "unknown option" in str(error), options
    except pl.Error as error:
        assert any(name in str(error) for name in (*options, "template")), options


@pytest.mark.parametrize("kind", CASES)
def test_any_value_converts_or_gets_an_error_that_names_its_option(kind):
    for name in TABLES[kind]:
        for value in JUNK:
            converts_or_explains({name: value}, kind)


@pytest.mark.parametrize("kind", CASES)
@settings(max_examples=50)
@given(data=st.data())
def test_so_does_any_mixture(kind, data):
    chosen = data.draw(st.lists(st.sampled_from(CASES[kind]), max_size=6))
    options = {name: value for case, _ in chosen for name, value in case.items()}
    spoiled = data.draw(st.sampled_from(list(options or TABLES[kind])))
    converts_or_explains({**options, spoiled: data.draw(st.sampled_from(JUNK))}, kind)
