"""`run`, against the library that it stands for."""

import json
import os
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from tiny.files import new_path, write
from tiny_lora import tiny_lora
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl

GREEDY = ["--temperature", 0, "-n", 6, "--json"]


@pytest.fixture
def library(model):
    """The text that the library gives, on a context like the command's."""

    def answer(messages, *, loading=None, **options):
        with pl.LLM(model, n_ctx=128, parallel=1, threads=1, **loading or {}) as llm:
            return llm.chat(messages, **{"temperature": 0, "max_tokens": 6, **options}).text

    return answer


def test_sampling_flags_reach_the_model(cli, tiny, library):
    options = {"temperature": 3, "top_k": 9, "top_p": 0.9, "min_p": 0, "seed": 5, "max_tokens": 9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert cli("run", *tiny, *flags, "--system", "Be brief.", "--json", "Hi").records[0][
        "text"
    ] == library(messages, **options)


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        ([], "\ufeffRead:\r\n\r\ncaf\u00e9\r\n"),
        (["Read:", "-i", "-", "--encoding", "utf-16"], "caf\u00e9".encode("utf-16")),
    ],
)
def test_a_prompt_can_be_piped(cli, tiny, library, arguments, stdin):
    (record,) = cli("run", *tiny, *GREEDY, *arguments, stdin=stdin).records
    assert record["text"] == library("Read:\n\ncaf\u00e9")
    assert (record["finish_reason"], record["usage"]["completion_tokens"]) == ("length", 6)


@pytest.mark.parametrize("limit", ["--max-tokens", "--n-ctx"])
def test_it_says_what_cut_the_answer_off(cli, tiny, limit):
    outcome = cli("run", *tiny, "--complete", "--seed", 1, limit, 8, "Hi")
    assert (outcome.status, outcome.err) == (0, f"pyllama: the answer was cut off by {limit}\n")
    assert outcome.out.strip()


def test_a_schema_comes_from_a_file(cli, tiny):
    Path("schema.json").write_text(json.dumps({"const": {"a": 1}}), "utf-8-sig")
    (record,) = cli("run", *tiny, "--schema", "schema.json", "--json", "Hi").records
    assert record["value"] == {"a": 1}
    Path("schema.json").write_text("{")
    assert "not valid JSON" in cli("run", *tiny, "--schema", "schema.json", "Hi").refusal


def test_an_image_is_seen(cli, tiny, library):
    PIL.Image.new("RGB", (32, 32), "red").save("red.png")
    projector = tiny_projector("vision")
    outcome = cli("run", *tiny, *GREEDY, "--projector", projector, "--image", "red.png", "Hi")
    seen = library([pl.Image("red.png"), "Hi"], loading={"projector": projector})
    assert outcome.records[0]["text"] == seen != library("Hi")


def test_adapters_apply_with_their_scales(cli, tiny, library, model):
    draw = np.random.default_rng(0).standard_normal
    lora = tiny_lora("a.gguf" if os.name == "nt" else "a:b.gguf")  # the drive has the colon there
    directions = {"direction.1": draw(model.n_embd, "f4")}
    vector = write(new_path("v.gguf"), {"general.architecture": "controlvector"}, directions)
    outcome = cli("run", *tiny, *GREEDY, "--lora", lora, "--control-vector", f"{vector}:-0.5", "Hi")
    both = {pl.Adapter(model, lora): 1, pl.ControlVector(model, vector): -0.5}
    assert outcome.records[0]["text"] == library("Hi", adapters=both) != library("Hi")


def test_model_flags_become_the_librarys_keywords(cli, monkeypatch):
    """These need devices that the machine lacks, so the test stops at the library's door."""

    def stop(source, **settings):
        seen.update(settings)
        raise pl.Error("stopped")

    seen = {}
    monkeypatch.setattr(pl, "LLM", stop)
    flags = (
        "--gpu-layers ALL --device A,B --device C --tensor-split 3,1.5 --cpu-experts all "
        "--rpc 127.0.0.1:1 --cache-type Q8_0 --template chatml --draft none"
    )
    assert "stopped" in cli("run", "-m", tiny_model("llama"), *flags.split(), "Hi").refusal
    assert seen == {
        "gpu_layers": "all",
        "devices": ["A", "B", "C"],
        "tensor_split": [3, 1.5],
        "cpu_experts": True,
        "rpc": ["127.0.0.1:1"],
        "cache_type": "q8_0",
        "template": "chatml",
        "draft": False,
        "parallel": 1,
        "progress": False,
    }
