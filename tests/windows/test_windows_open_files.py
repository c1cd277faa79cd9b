"""Windows lets nobody replace or delete a file that is open, and enforces its locks."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from io import FileIO

import pytest
from support import EXACT, run_python
from tiny_models import tiny_model

import pyllama as pl
from pyllama._base import atomic
from pyllama.cli.outputs.output import claimed
from pyllama.core.model.files.weight_files import WeightFiles, read_at


def test_a_loaded_model_is_not_replaced_until_it_is_closed(tmp_path):
    path = pl.quantize(tiny_model("llama"), tmp_path / "model.gguf", "Q8_0")
    before = path.read_bytes()
    with pl.LLM(path, n_ctx=64, **EXACT) as llm:
        with pytest.raises(pl.InvalidArgumentError, match=r"cannot replace .* a loaded model"):
            pl.quantize(tiny_model("llama"), path, "Q4_0")
        assert llm.complete("Hi", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)

    assert pl.quantize(tiny_model("llama"), path, "Q4_0").stat().st_size < len(before)


def test_a_conversation_that_another_program_has_open_is_kept(llm, tmp_path):
    talk = llm.conversation(max_tokens=2)
    talk.save(path := tmp_path / "talk.chat")
    talk.send("Hello")
    with path.open("rb"), pytest.raises(pl.StateError, match=r"cannot replace .* open"):
        talk.save(path)

    assert not llm.load_conversation(path).messages


def test_a_write_within_the_same_second_is_noticed(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    os.utime(path, ns=(0, 10**18))
    files = WeightFiles([path])
    path.write_bytes(b"new")
    os.utime(path, ns=(0, 10**18 + 10**6))

    assert files.have_changed()
    files.close()


def test_threads_that_read_one_file_each_get_their_own_place(tmp_path):
    (path := tmp_path / "bytes").write_bytes(content := bytes(range(256)) * 8)
    with FileIO(path) as file, ThreadPoolExecutor(4) as threads:
        read = threads.map(lambda offset: read_at(file, offset, 1), range(len(content)))

        assert b"".join(read) == content


def test_a_batch_excludes_a_second_writer_and_no_reader(tmp_path):
    (source := tmp_path / "in").touch()
    path = tmp_path / "out.jsonl"
    with source.open("rb") as lines, claimed(path, [lines]) as output:
        output.file.write(b"first\n")
        output.file.flush()
        with (
            pytest.raises(pl.InvalidArgumentError, match="another batch"),
            claimed(path, [lines]),
        ):
            pass
        assert shutil.copy(path, tmp_path / "copy").read_bytes() == b"first\n"


def test_only_a_killed_writers_scratch_is_swept(tmp_path):
    script = """
        import os, pathlib, sys
        from pyllama._base import atomic
        with atomic.replacing(pathlib.Path(sys.argv[1])):
            os._exit(0)
    """
    with atomic.replacing(tmp_path / "kept") as draft:
        draft.write_text("whole")
        run_python(script, tmp_path / "lost")
        assert len(list(tmp_path.iterdir())) == 2
        atomic.sweep(tmp_path)

    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept", "whole")]
