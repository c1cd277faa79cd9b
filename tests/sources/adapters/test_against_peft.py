"""What peft saves, on our imports and on upstream's conversions, against peft's own logits."""

import os
import subprocess
import sys

import numpy as np
import pytest
from sources.references.peft_checkpoints import BASES, LORAS, PROMPT, REFUSED
from support import EXACT, TESTS, log_softmax, needs_torch

import pyllama as pl
from pyllama.core.model.files.header import Header
from pyllama.sources.adapters import modules, places

pytestmark = needs_torch


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    script = "import sys, sources.references.peft_checkpoints as p; p.build(sys.argv[1])"
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", script, folder]
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr[-3000:]
    return folder


def source(built, base):
    folder = built / "bases" / base
    return f"{folder}:F32" if BASES[base][2] is None else folder / "model.gguf"


def error(llm, folder, **options):
    reply = llm.complete(PROMPT, max_tokens=1, temperature=0, logprobs=20, **options)
    expected = log_softmax(np.load(folder / "logits.npy"))
    return max(abs(logprob - expected[token]) for token, logprob in reply.logprobs[0].top)


@pytest.mark.parametrize("name", LORAS)
def test_the_logits_are_pefts(built, name):
    base, lora = LORAS[name][0], built / "loras" / name
    with pl.LLM(source(built, base), n_ctx=64, projector=False, **EXACT) as llm:
        plain = error(llm, built / "bases" / base)
        adapted = error(llm, lora, adapters=pl.Adapter(llm.model, lora))
        left_out = error(llm, lora)
    assert max(plain, adapted) < (0.02 if "gemma4" in base else 0.003)  # its base is that far off
    assert left_out > 0.1


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_named(built, name):
    base, _, words = REFUSED[name]
    with pl.Model(source(built, base)) as model, pytest.raises(pl.UnsupportedError, match=words):
        pl.Adapter(model, built / "loras" / name)


def test_each_supported_family_is_compared(built):
    headers = (Header.read(pl.sources.resolve(source(built, base))) for base in BASES)
    assert set(map(places.family, headers)) == set(modules.FAMILIES)
