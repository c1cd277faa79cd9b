import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from subprocess import PIPE, Popen

import pytest
from sources.references.tiny_checkpoints import write_checkpoint

from pyllama.errors import ModelError
from pyllama.sources import cache, resolve

PAUSING_IMPORT = """
import sys
from pyllama.sources import resolve

def pause(fraction):
    if fraction > 0.5 and not sys.stdin.closed:
        print("halfway", flush=True)
        sys.stdin.read()
        sys.stdin.close()

print(resolve(sys.argv[1], progress=pause))
"""


@contextmanager
def paused_import(source):
    """A process that is halfway through writing, and goes on when its stdin is closed."""
    command = [sys.executable, "-c", PAUSING_IMPORT, source]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True) as child:
        assert child.stdout.readline() == "halfway\n"
        yield child


def contents(models):
    return {path for path in models.rglob("*") if path.name != ".lock"}


def test_a_second_use_imports_nothing(checkpoint, models):
    first, seen = resolve(checkpoint), []
    assert resolve(f"{checkpoint}/../tiny/:q8_0", progress=seen.append) == first
    assert (first.parent, seen) == (models, [])


def test_the_key(tmp_path, checkpoint, monkeypatch):
    twin = write_checkpoint(tmp_path / "elsewhere" / checkpoint.name)
    for path in (*checkpoint.iterdir(), *twin.iterdir()):
        os.utime(path, (0, 0))
    entries = [resolve(checkpoint), resolve(twin), resolve(f"{checkpoint}:F16")]
    for name in ("model.safetensors", "tokenizer_config.json"):
        os.utime(checkpoint / name, (1, 1))
        entries.append(resolve(checkpoint))
    monkeypatch.setattr(cache, "IMPORTER_VERSION", cache.IMPORTER_VERSION + 1)
    entries.append(resolve(checkpoint))
    assert len(set(entries)) == len(entries)

    (checkpoint / "train.log").touch()
    assert resolve(checkpoint) == entries[-1]


def test_the_next_import_clears_up_after_a_killed_one(checkpoint, models):
    with paused_import(f"{checkpoint}:F32") as child:
        child.kill()
    assert contents(models)
    assert not list(models.glob("*.gguf"))
    entry = resolve(checkpoint)
    assert contents(models) == {entry}


def test_ctrl_c_leaves_nothing(checkpoint, models):
    def interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve(checkpoint, progress=interrupt)
    assert not contents(models)


def test_of_two_at_once_the_second_waits_and_shares(checkpoint, models):
    seen = []
    with ThreadPoolExecutor() as pool, paused_import(checkpoint) as child:
        second = pool.submit(resolve, checkpoint, progress=seen.append)
        assert not wait([second], timeout=1).done
        child.stdin.close()
        entry = second.result()
        assert child.stdout.read().strip() == str(entry)
    assert (contents(models), seen) == ({entry}, [])
    shared = entry.read_bytes()
    entry.unlink()
    assert resolve(checkpoint).read_bytes() == shared


def test_a_cache_that_cannot_be_written(checkpoint, models):
    models.parent.touch()
    with pytest.raises(ModelError, match=r"cannot get the model.*cache"):
        resolve(checkpoint)
