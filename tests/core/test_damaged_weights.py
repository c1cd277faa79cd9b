"""Weights that are damaged, or that change under a loaded model, are named as the cause."""

import os
import shutil

import gguf
import numpy as np
import pytest
from encoders.tiny_heads import bert_file
from support import EXACT, TOLERANCE, error_from_fresh, run_python
from tiny_models import tiny_model

import pyllama as pl

GREEDY = {"temperature": 0, "max_tokens": 4, "cache": False}


@pytest.fixture
def path(tmp_path):
    return shutil.copyfile(tiny_model("llama"), tmp_path / "model.gguf")


def change(path, name, value):
    """One number, away from the middle of its tensor."""
    [tensor] = (each for each in gguf.GGUFReader(path, "r+").tensors if each.name == name)
    tensor.data.reshape(-1)[1] = value
    tensor.data.flush()


@pytest.mark.parametrize(
    "overwrite",
    [
        "shutil.copyfile(other, path)",
        "os.truncate(path, 0)",
        "os.truncate(path, 0); files = llm.model._loaded.files; files._stamps = files._read_stamps()",
    ],
    ids=["copied over", "emptied", "emptied in the middle of a step"],
)
def test_a_file_that_is_overwritten_fails_its_requests_by_name(path, overwrite):
    script = f"""
        import os, shutil, sys, pyllama as pl
        path, other = sys.argv[1:]
        llm = pl.LLM(path, n_ctx=64)
        llm.complete("Hi", max_tokens=1)
        {overwrite}
        for _ in range(2):
            try:
                print(llm.complete("Ho", max_tokens=1))
            except pl.ModelError as error:
                print(error)
        print(len(pl.LLM(other, n_ctx=64).complete("Ho", max_tokens=1).tokens))
    """
    *errors, afterwards = run_python(script, path, tiny_model("llama", seed=1)).splitlines()
    assert errors == [f"{path} has changed since it was loaded: load it again"] * 2
    assert afterwards == "1"


def test_one_that_is_touched_replaced_or_deleted_goes_on_serving(path, tmp_path):
    with pl.LLM(path, n_ctx=64, **EXACT) as llm:
        before = llm.complete("Hi", **GREEDY).tokens
        other = shutil.copyfile(tiny_model("llama", seed=1), tmp_path / "other")
        for act in (lambda: os.utime(path, (1, 1)), lambda: other.replace(path), path.unlink):
            act()
            assert llm.complete("Hi", **GREEDY).tokens == before
            assert not llm.model.has_changed


def test_a_nan_is_blamed_on_the_model(tmp_path):
    path = shutil.copyfile(tiny_model("llama", vocab="test"), tmp_path / "model.gguf")
    change(path, "blk.0.attn_norm.weight", np.nan)
    with pl.LLM(path, n_ctx=64, **EXACT) as llm:
        for options in ({}, {"temperature": 0}, {"logprobs": 1}):
            with pytest.raises(pl.ModelError, match=r"NaN.*model\.gguf is damaged"):
                llm.complete([5, 6], max_tokens=1, **options)
        with pytest.raises(pl.ModelError, match="NaN"):
            llm.score([5, 6], [[7]])
    change(
        path := shutil.copyfile(bert_file(), tmp_path / "bert.gguf"), "blk.0.attn_v.weight", np.nan
    )
    with pl.Embedder(path, **EXACT) as embedder, pytest.raises(pl.ModelError, match="NaN"):
        embedder.embed("tide")


@pytest.mark.parametrize("share", [0.001, 0.1, 0.6])
def test_a_tail_of_zeros_is_a_broken_download(path, share):
    size = path.stat().st_size
    os.truncate(path, int(size * (1 - share)))
    os.truncate(path, size)
    with pytest.raises(pl.ModelError, match=r"ends in zeros.*Download it again"):
        pl.Model(path)


def test_a_state_is_read_again_by_a_model_that_differs_in_one_weight(tmp_path):
    base = tiny_model("llama", vocab="test")
    change(tuned := shutil.copyfile(base, tmp_path / "tuned.gguf"), "blk.0.attn_v.weight", 9)
    with pl.LLM(base, n_ctx=64, **EXACT) as llm:
        llm.save_state(tmp_path / "state", [5, 6, 7])
    with pl.LLM(tuned, n_ctx=64, **EXACT) as llm:
        llm.load_state(tmp_path / "state")
        reply = llm.complete([5, 6, 7, 8], max_tokens=1, logprobs=3)
        assert reply.usage.cached_tokens == 3
        assert error_from_fresh(llm.model, [5, 6, 7, 8], reply) < TOLERANCE
