"""Which kernels run, and that what pyllama says of it is true."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from graphs import needs_kernels
from support import SMOLLM, run_python
from tiny_models import tiny_model

import pyllama as pl
from pyllama.core.native import kernels

pytestmark = needs_kernels
on_x86 = pytest.mark.skipif(kernels.chosen() == "neon", reason="ggml still repacks on ARM")


def command(*arguments):
    return run_python("from pyllama.cli import main; main()", *arguments)


@pytest.mark.parametrize("name", kernels.available()[1:])
def test_each_narrower_set_passes_the_same_tests(name, monkeypatch):
    monkeypatch.setenv("PYLLAMA_KERNELS", name)
    assert json.loads(command("doctor", "--json"))["kernels"] == name
    files = [f"test_{part}.py" for part in ("products", "attention", "delta_net", "rows")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", *files],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


def test_a_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("PYLLAMA_KERNELS", "mmx")
    with pytest.raises(pl.InvalidArgumentError, match=f"'mmx'.* has {kernels.available()[0]}"):
        pl.Model(tiny_model("llama"))


def described(source, **settings):
    return {
        choice.work: choice.kernels or choice.reason
        for choice in pl.inspect(source, **settings).kernels
    }


@on_x86
def test_a_model_is_told_what_runs_each_kind_of_its_work(tmp_path):
    mixture = pl.quantize(tiny_model("dots1"), tmp_path / "mixture.gguf", "Q8_0")
    kinds = ["F32 products", "Q8_0 experts", "Q8_0 products", "attention"]
    assert described(mixture) == dict.fromkeys(kinds, kernels.chosen())
    assert described(mixture, flash_attention=False)["attention"] == "flash attention is off"
    assert described(tiny_model("qwen35"))["delta net"] == kernels.chosen()
    assert "attention" not in described(tiny_model("mamba"))
    ternary = pl.quantize(SMOLLM + ":F16", tmp_path / "ternary.gguf", "TQ2_0")
    assert described(ternary)["TQ2_0 products"] == "ours do not read TQ2_0"


def test_the_switch_gives_the_engines_own_kernels_and_says_so(monkeypatch):
    script = """
        import sys, pyllama as pl
        with pl.LLM(sys.argv[1], n_ctx=64) as llm:
            print(llm.complete("A", max_tokens=1, temperature=0, logprobs=True).logprobs[0].logprob)
    """
    ours = float(run_python(script, path := tiny_model("llama")))
    assert kernels.chosen() in command("inspect", path)
    monkeypatch.setenv("PYLLAMA_STOCK_KERNELS", "1")
    assert 0 < abs(float(run_python(script, path)) - ours) < 0.02
    for arguments in (["doctor"], ["inspect", path]):
        assert "llama.cpp's: PYLLAMA_STOCK_KERNELS is set" in command(*arguments)


@on_x86
def test_weights_stay_in_their_file(tmp_path):
    path = pl.quantize(SMOLLM + ":F16", tmp_path / "small.gguf", "Q4_0")
    script = """
        import sys, pyllama as pl
        from held_memory import held_privately as private
        pl.Model(sys.argv[1], vocab_only=True).close()
        before = private()
        with pl.Model(sys.argv[1]):
            print(private() - before)
    """
    if not psutil.LINUX:
        pytest.skip("only Linux says how much memory is shared")
    assert int(run_python(script, path)) < path.stat().st_size / 4
