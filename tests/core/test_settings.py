"""The table of options: it covers the engine's parameters, and each value runs."""

import typing

import numpy as np
import pytest
from core.helpers import distance, exact_context, feed
from support import TOLERANCE, random_tokens
from tiny_models import tiny_model

import pyllama as pl
from pyllama._base import machine
from pyllama.capi import ffi
from pyllama.core.model.settings import CacheType, ContextSettings, ModelSettings

TABLES = {"llama_model_params": ModelSettings, "llama_context_params": ContextSettings}
SET_BY_CONSTRUCTORS = {
    "llama_model_params": {
        "devices",
        "n_gpu_layers",
        "no_alloc",
        "progress_callback",
        "tensor_split",
        "tensor_buft_overrides",
    },
    "llama_context_params": {"n_ctx", "n_seq_max", "kv_unified"},
}
LEFT_OUT = {
    "llama_model_params": {
        "kv_overrides": "not a scalar, and it would bypass the checks of the header",
        "progress_callback_user_data": "a closure carries what the callback needs",
        "load_mtp": "multi-token prediction is not offered",
    },
    "llama_context_params": {
        "n_rs_seq": "experimental upstream",
        "n_outputs_max": "a batch with more outputs than this aborts",
        "n_outputs_max_per_seq": "only backend samplers need it",
        "ctx_type": "multi-token prediction is not offered",
        "ctx_other": "multi-token prediction is not offered",
        "cb_eval": "a debugging callback",
        "cb_eval_user_data": "a debugging callback",
        "moe_cache_size": "experimental upstream",
        "moe_cache_cpu_share": "experimental upstream",
        "abort_callback": "set for each step that can be stopped",
        "abort_callback_data": "set for each step that can be stopped",
        "no_perf": "timings are taken in Python",
        "samplers": "experimental upstream",
        "n_samplers": "experimental upstream",
    },
}


@pytest.mark.parametrize("struct", TABLES)
def test_every_field_is_set_or_left_out_for_a_reason(struct):
    in_table = {
        f for hint in TABLES[struct].__annotations__.values() for f in hint.__metadata__[1:]
    }
    accounted = [*in_table, *SET_BY_CONSTRUCTORS[struct], *LEFT_OUT[struct]]
    assert sorted(accounted) == sorted(name for name, _ in ffi.typeof(f"struct {struct}").fields)


def listed_values(table):
    """Every value of each option whose type lists them."""

    def values(hint):
        if hint is bool:
            return [True, False]
        if typing.get_origin(hint) is typing.Literal:
            return typing.get_args(hint)
        return [value for part in typing.get_args(hint) for value in values(part)]

    hints = typing.get_type_hints(table)
    return [(name, value) for name, hint in hints.items() for value in values(hint)]


TOKENS = [token % 256 for token in random_tokens(80)]


def last_logits(model, **settings):
    with exact_context(model, **settings) as context:
        feed(context, TOKENS)
        return context.logits()


@pytest.fixture(scope="module")
def small():
    with pl.Model(tiny_model("llama", vocab="test")) as model:
        yield model


NEEDS_MORE = {("gpu_layers", "all"), ("vocab_only", True)}


@pytest.mark.parametrize(
    ("name", "value"),
    [item for item in listed_values(ModelSettings) if item not in NEEDS_MORE] + [("main_gpu", 0)],
)
def test_how_weights_are_loaded_does_not_change_them(small, name, value):
    with pl.Model(small.path, **{name: value}) as model:
        assert distance(last_logits(model), last_logits(small)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "value"), [item for item in listed_values(ContextSettings) if item[1] != "rank"]
)
def test_every_listed_context_option_runs(small, name, value):
    with pl.Context(small, n_ctx=128, threads=1, **{name: value}) as context:
        feed(context, TOKENS)
        row = context.embeddings() if name == "pooling" else context.logits()
    assert np.isfinite(row).all() and row.std() > 0.1


YARN = {"rope_scaling": "yarn", "rope_freq_scale": 0.25}


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"causal": False}),
        ({}, {"cache_type_k": "q4_0"}),
        ({}, {"cache_type_v": "bf16"}),
        ({}, {"rope_freq_base": 500}),
        ({}, {"rope_freq_scale": 0.25}),
        ({"rope_freq_scale": 0.25}, {"rope_scaling": "yarn"}),
        (YARN, {"yarn_ext_factor": 0.5}),
        ({**YARN, "yarn_ext_factor": 0}, {"yarn_attn_factor": 2}),
        (YARN, {"yarn_beta_fast": 200}),
        (YARN, {"yarn_beta_slow": 16}),
        (YARN, {"yarn_orig_ctx": 64}),
    ],
    ids=str,
)
def test_an_option_reaches_the_engine(small, base, change):
    assert distance(last_logits(small, **base), last_logits(small, **base, **change)) > TOLERANCE


@pytest.mark.parametrize("cache_type", typing.get_args(CacheType))
def test_every_cache_type_shifts_and_restores(small, cache_type):
    with pl.Context(small, n_ctx=128, n_seq=2, threads=1, cache_type=cache_type) as context:
        feed(context, TOKENS)
        context.memory.shift(0, 7)
        context.restore(context.save(0), 1)
        rows = []
        for seq in (0, 1):
            feed(context, [5], seq)
            rows.append(context.logits())
    assert distance(*rows) < TOLERANCE


def test_batch_sizes_are_read_back(small):
    with pl.Context(small, n_ctx=300, n_seq=2, n_batch=100, n_ubatch=7, threads=1) as context:
        assert (context.n_ctx, context.cache_tokens) == (300, 768)
        assert (context.n_batch, context.n_ubatch) == (100, 7)


@pytest.mark.skipif(machine.usable_cpus() < 2, reason="needs two CPUs")
@pytest.mark.parametrize("threads", [{"threads": 2}, {"threads_batch": 2}])
def test_more_threads_give_the_same_result(small, threads):
    assert distance(last_logits(small, **threads), last_logits(small)) < TOLERANCE


def test_more_threads_than_cpus_are_cut_with_a_warning(small):
    usable = machine.usable_cpus()
    with pytest.warns(RuntimeWarning, match="CPUs are usable"):
        assert pl.Context(small, n_ctx=8, threads=usable + 1).threads == usable


@pytest.mark.parametrize(
    "settings",
    [
        {"n_ctx": 0},
        {"n_ctx": 2**31},
        {"n_ctx": 8.0},
        {"n_seq": 0},
        {"n_seq": 257},
        {"n_seq": 9, "n_batch": 8},
        {"n_seq": 9, "n_ubatch": 8},
        {"cache_tokens": 8, "n_ctx": 9},
        {"n_batch": 0},
        {"threads": 0},
        {"threads": 513},
        {"cpus": []},
        {"cpus": [511]},
        {"cache_type": "q2_k"},
        {"cache_type_v": "q8_0", "flash_attention": False},
        {"pooling": 7},
        {"pooling": "mean", "embeddings": False},
        {"rope_freq_base": float("nan")},
        {"swa_full": "no"},
    ],
    ids=str,
)
def test_impossible_settings_raise(small, settings):
    with pytest.raises(pl.InvalidArgumentError):
        pl.Context(small, **settings)


def test_ranking_needs_a_head(small):
    with pytest.raises(pl.UnsupportedError, match="classification head"):
        pl.Context(small, pooling="rank")
