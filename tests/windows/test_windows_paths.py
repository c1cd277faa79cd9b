"""Folders with spaces, with letters outside any code page, and past 260 characters."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
from support import EXACT
from tiny_lora import tiny_lora
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl

NAMES = {
    "spaces": "Program Files (x86)",
    "letters": "Zoë Дмитрий 模型 🦙",
    "long": "/".join(["a long name " * 5 + "here"] * 5),
}
NOT_IMPORTED = shutil.ignore_patterns("kit", "converter", "include")
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(params=NAMES)
def folder(request, tmp_path, monkeypatch):
    (folder := tmp_path / NAMES[request.param]).mkdir(parents=True)
    monkeypatch.setenv("PYLLAMA_CACHE", str(folder / "cache"))
    if request.param == "long" and hasattr(ctypes.windll.ntdll, "wine_get_version"):
        # Wine 8 fails Python's own realpath past 260 characters.
        monkeypatch.setattr(os.path, "realpath", lambda path, **_: os.path.abspath(path))  # noqa: PTH100
    return folder


def test_a_model_an_adapter_and_a_projector_load(folder):
    def tokens(model, adapter, projector):
        image = pl.Image(PIL.Image.new("RGB", (32, 32), "red"))
        with pl.LLM(model, adapters={adapter: 2}, projector=projector, n_ctx=256, **EXACT) as llm:
            return llm.chat(["What is this?", image], **GREEDY).tokens

    files = [tiny_model("llama"), tiny_lora(), tiny_projector("vision")]

    assert tokens(*(shutil.copy(file, folder) for file in files)) == tokens(*files)


def test_a_model_is_quantized(folder, tmp_path):
    there = pl.quantize(shutil.copy(tiny_model("llama"), folder), folder / "small.gguf", "Q8_0")
    here = pl.quantize(tiny_model("llama"), tmp_path / "small.gguf", "Q8_0")

    assert there.read_bytes() == here.read_bytes()


def test_a_conversation_is_saved_over_itself_and_resumes(folder, llm):
    talk = llm.conversation(**GREEDY)
    for text in ("Hello", "Zoë\r\n\x1a"):  # which a file opened as text would change
        talk.send(text)
        talk.save(folder / "talk.chat")

    assert llm.load_conversation(folder / "talk.chat").messages == talk.messages


@pytest.mark.parametrize("folder", ["letters"], indirect=True)
def test_the_package_runs_from_such_a_folder(folder):
    shutil.copytree(Path(pl.__file__).parent, folder / "pyllama", ignore=NOT_IMPORTED)
    script = "import sys, pyllama as pl; pl.Model(sys.argv[1]).close(); print(ascii(pl.__file__))"
    output = subprocess.check_output(
        [sys.executable, "-c", script, tiny_model("llama")],
        env=os.environ | {"PYTHONPATH": str(folder)},
        text=True,
    )

    assert output.strip() == ascii(str(folder / "pyllama" / "__init__.py"))
    assert any((folder / "cache" / "tried").iterdir())
