"""PyInstaller freezes a program with no flags of ours, and the result needs no Python."""

import json
import shutil
import subprocess
import sys
import venv

import pytest
from sources.references.tiny_checkpoints import edit_json, write_checkpoint
from support import EXACT, TESTS
from tiny_models import tiny_model

import pyllama as pl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PROGRAM = """
import json, sys
import psutil
import pyllama as pl

def refusal(source):
    try:
        pl.Model(source)
    except pl.ModelError as error:
        return str(error)

model, damaged, checkpoint, exotic, settings = sys.argv[1:]
with pl.LLM(model, n_ctx=128, **json.loads(settings)) as llm:
    seen = {
        "tokens": llm.chat("Hello", temperature=0, max_tokens=8).tokens,
        "value": llm.complete("a", schema={"enum": ["frozen"]}).value,
    }
seen["damaged"], seen["exotic"] = refusal(damaged), refusal(exotic)
seen["imported"] = pl.Model(checkpoint).architecture
seen["quantized"] = pl.inspect(pl.quantize(model, "small.gguf", "Q8_0")).quantization
seen["devices"] = [device.name for device in pl.system_info().devices]
seen["files"] = [mapped.path for mapped in psutil.Process().memory_maps()]
print(json.dumps(seen))
"""
# huggingface_hub mentions them, so where they are installed PyInstaller spends minutes on them.
HEAVY = ("torch", "transformers", "ray", "pandas", "pyarrow")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


@pytest.fixture(params=["wheel", "checkout"])
def pyinstaller(request, tmp_path):
    if request.param == "checkout":
        yield [sys.executable, "-m", "PyInstaller", *(f"--exclude-module={name}" for name in HEAVY)]
        return
    tag = f"cp{sys.version_info.major}{sys.version_info.minor}"
    wheels = sorted(TESTS.parent.glob(f"dist/*-{tag}-*.whl"), key=lambda file: file.stat().st_mtime)
    if not wheels:
        pytest.skip("there is no wheel: run `python build.py wheel`")
    venv.create(environment := tmp_path / "environment")
    python = environment / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", wheels[-1], "pyinstaller")
    yield [python, "-m", "PyInstaller"]
    shutil.rmtree(environment)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads which files are mapped")
def test_a_frozen_program_runs_from_another_folder(pyinstaller, tmp_path):
    build, elsewhere = tmp_path / "build", tmp_path / "elsewhere"
    for folder in (build, elsewhere):
        folder.mkdir()
    (build / "program.py").write_text(PROGRAM)
    run(*pyinstaller, "program.py", cwd=build)
    moved = (build / "dist" / "program").rename(tmp_path / "moved żółw")
    shutil.rmtree(build)

    model = tiny_model("llama")
    damaged = tmp_path / "damaged.gguf"  # the engine aborts on a token that is listed twice
    damaged.write_bytes(model.read_bytes().replace(b"<0x42>", b"<0x41>", 1))
    exotic = write_checkpoint(tmp_path / "exotic")
    edit_json(exotic / "config.json", architectures=["MambaForCausalLM"])
    arguments = [model, damaged, write_checkpoint(tmp_path / "tiny"), exotic, json.dumps(EXACT)]
    bare = {"PYLLAMA_CACHE": str(tmp_path / "cache"), "PYTHONUTF8": "1", "LC_ALL": "C.UTF-8"}
    result = run(moved / "program", *arguments, cwd=elsewhere, env=bare)

    seen = json.loads(result.stdout)
    with pl.LLM(model, n_ctx=128, **EXACT) as llm:
        assert seen["tokens"] == llm.chat("Hello", temperature=0, max_tokens=8).tokens
    assert (seen["value"], seen["imported"], seen["quantized"]) == ("frozen", "llama", "Q8_0")
    assert "failed a trial load" in seen["damaged"]
    assert "frozen program cannot run" in seen["exotic"]
    assert "CPU" in seen["devices"]
    ours = [file for file in seen["files"] if "libpyllama" in file or "ggml" in file]
    assert len(ours) == len({file.rpartition("/")[2] for file in ours}) >= 5
    assert all(file.startswith(str(moved)) for file in ours)
    assert not any("site-packages" in file for file in seen["files"])
    shutil.rmtree(moved)
