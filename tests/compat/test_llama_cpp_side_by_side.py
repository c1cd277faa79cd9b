"""One program sees the same from llama-cpp-python and from pyllama.

The default suite compares with a record of the original's output. To make that again, run this file
with LLAMA_CPP_PYTHON set, as ci/slow.sh sets it, and with `tests` in PYTHONPATH.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support import SMOLLM, run_python
from tiny_models import CHATML, tiny_model

from pyllama.sources import resolve

PROGRAM = Path(__file__).with_name("llama_cpp_program.py")
RECORD = PROGRAM.with_suffix(".json")


def tiny_files():
    return [tiny_model("llama", template="{{ bos_token }}" + CHATML)]


def real_files():
    return resolve(f"{SMOLLM}:F32"), resolve("sentence-transformers/all-MiniLM-L6-v2")


def from_the_original(files):
    command = [os.environ["LLAMA_CPP_PYTHON"], "-I", PROGRAM, *files]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def from_pyllama(files):
    script = """
        import runpy, sys
        import pyllama

        pyllama.compat.llama_cpp.install()
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    return run_python(script, PROGRAM, *files, timeout=600)


def differences(ours, theirs, place=""):
    if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
        return [d for key in theirs for d in differences(ours[key], theirs[key], f"{place}/{key}")]
    if isinstance(theirs, list) and isinstance(ours, list) and len(ours) == len(theirs):
        return differences(dict(enumerate(ours)), dict(enumerate(theirs)), place)
    expected = pytest.approx(theirs, abs=0.01) if isinstance(theirs, float) else theirs
    return [] if ours == expected else [f"{place}: {ours!r}, and not {theirs!r}"]


def test_it_sees_what_the_original_was_recorded_to_give():
    ours, theirs = json.loads(from_pyllama(tiny_files())), json.loads(RECORD.read_text("utf-8"))
    assert not (found := differences(ours, theirs)), "\n".join(found)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("files", [tiny_files, real_files])
def test_it_sees_what_the_original_gives(files):
    ours, theirs = (json.loads(run(files())) for run in (from_pyllama, from_the_original))
    assert not (found := differences(ours, theirs)), "\n".join(found)


if __name__ == "__main__":
    RECORD.write_text(from_the_original(tiny_files()), "utf-8")
