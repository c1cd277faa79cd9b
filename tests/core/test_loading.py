"""Opening a model, and saying what is wrong with one that cannot be opened."""

import logging
import os
import shutil

import pytest
from support import run_python
from tiny_models import CHATML, N_EMBD, VOCAB_FOLDER, tiny_model

import pyllama as pl

without_gpu = pytest.mark.skipif(
    any("gpu" in device.kind for device in pl.devices()), reason="this machine has a GPU"
)


def small(**keywords):
    return tiny_model("llama", vocab="test", **keywords)


def test_a_model_describes_itself(model):
    assert (model.architecture, model.n_ctx_train) == ("llama", 4096)
    assert (model.n_embd, model.n_layer) == (N_EMBD, 4)
    assert model.weight_bytes == 4 * model.n_params
    assert model.metadata["tokenizer.chat_template"] == CHATML
    assert "tokenizer.ggml.tokens" not in model.metadata
    assert model.path.name in repr(model)
    with pytest.raises(TypeError):
        model.metadata["general.name"] = "another"


def test_metadata_keeps_its_types():
    values = {"a.int": -3, "a.float": 0.5, "a.bool": True, "a.text": "ż", "a.list": ["x", "y"]}
    metadata = pl.inspect(small(metadata=values)).metadata
    assert repr({key: metadata[key] for key in values}) == repr(values)


def test_inspect_agrees_with_loading_and_counts_every_shard():
    info = pl.inspect(small(shards=3))
    with pl.Model(small()) as whole, pl.Model(info.path) as split:
        assert info.weight_bytes == split.weight_bytes == 4 * whole.n_params
        assert (info.architecture, info.n_ctx_train) == ("llama", 4096)


def test_devices_include_the_cpu(model):
    (cpu,) = (device for device in pl.devices() if device.kind == "cpu")
    assert 0 < cpu.memory_free <= cpu.memory_total
    with pl.Model(small(), devices=["cpu"], gpu_layers=0) as on_cpu:
        assert [device.name for device in on_cpu.devices] == [cpu.name]


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
DAMAGE = {
    "is an empty file": lambda data: b"",
    "cut short: it has": lambda data: data[: len(data) // 2],
    "cut short or damaged": lambda data: data[:200],
    "Git LFS pointer": lambda data: LFS_POINTER,
    "not a GGUF file": lambda data: b"<!DOCTYPE html>" + data,
    "damaged: .*version": lambda data: data[:4] + b"\x63\0\0\0" + data[8:],
}


@pytest.mark.parametrize("open_it", [pl.Model, pl.inspect])
@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, fault, open_it):
    path = tmp_path / "broken.gguf"
    path.write_bytes(DAMAGE[fault](small().read_bytes()))
    with pytest.raises(pl.ModelError, match=rf"broken\.gguf.*{fault}"):
        open_it(path)


def test_what_is_no_model_file_says_so(tmp_path):
    with pytest.raises(pl.ModelError, match="no such file"):
        pl.Model(tmp_path / "absent.gguf")
    with pytest.raises(pl.ModelError, match=tmp_path.name):
        pl.Model(tmp_path)
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(pl.ModelError, match="not a regular file"):
        pl.Model(tmp_path / "pipe.gguf")


def test_a_missing_shard_is_named(tmp_path):
    first = small(shards=3)
    shutil.copytree(first.parent, tmp_path, dirs_exist_ok=True)
    next(tmp_path.glob("*-00002-*")).unlink()
    with pytest.raises(pl.ModelError, match=r"00002-of-00003\.gguf, a shard of .* is missing"):
        pl.Model(tmp_path / first.name)


def test_an_unknown_architecture_is_named_with_the_engines_version():
    path = small(metadata={"general.architecture": "madeup9"})
    with pytest.raises(pl.ModelError, match=r"llama\.cpp .*[0-9a-f]{7}.*madeup9"):
        pl.Model(path)
    assert pl.inspect(path).architecture == "madeup9"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("block_count", 0, "block_count is 0"),
        ("block_count", 513, "block_count is 513"),
        ("rope.scaling.type", "spiral", "spiral"),
        ("pooling_type", 7, "pooling_type is 7"),
        ("block_count", 5, "blk.4"),
        ("embedding_length", None, "embedding_length"),
    ],
)
def test_impossible_metadata_is_an_error_not_an_abort(key, value, message):
    script = """
        import sys, pyllama as pl
        try:
            pl.Model(sys.argv[1])
        except pl.ModelError as error:
            print(error)
    """
    assert message in run_python(script, small(metadata={f"llama.{key}": value}))


def test_odd_paths_load(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = shutil.copy(small(), tmp_path / "my żółw 模型.gguf")
    for source in (f"~/{path.name}", path.name, path):
        with pl.Model(source) as model:
            assert model.path == path


def test_an_unknown_option_names_the_nearest_before_anything_is_fetched(model):
    with pytest.raises(TypeError, match="did you mean 'gpu_layers'"):
        pl.Model("/no/such/file.gguf", n_gpu_layer=4)
    with pytest.raises(TypeError, match="did you mean 'n_ctx'"):
        pl.Context(model, nctx=4)


@without_gpu
@pytest.mark.parametrize("option", [{"gpu_layers": 20}, {"gpu_layers": "all"}, {"main_gpu": 1}])
def test_asking_for_a_missing_gpu_says_what_to_install(option):
    with pytest.raises(pl.BackendError, match="pyllama backend install"):
        pl.Model(small(), **option)


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(pl.BackendError, match=r"'Abacus0'.*CPU"):
        pl.Model(small(), devices="Abacus0")


def test_a_vocabulary_alone_tokenizes_but_does_not_run():
    path = VOCAB_FOLDER / "ggml-vocab-llama-spm.gguf"
    with pl.Model(path, vocab_only=True) as model, pytest.raises(pl.UnsupportedError):
        pl.Context(model)
    with pytest.raises(pl.ModelError, match="tensor"):
        pl.Model(path)


def test_a_long_context_model_has_a_bounded_default():
    with pl.Model(small(n_ctx_train=131072)) as model:
        context = pl.Context(model, threads=1)
        assert (context.n_ctx, context.cache_tokens) == (8192, 8192)


def test_progress_runs_from_nothing_to_everything():
    fractions = []
    pl.Model(small(), progress=fractions.append).close()
    assert len(fractions) > 2
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)


@pytest.mark.parametrize("at", [0, 0.5, 1])
@pytest.mark.parametrize("error", [OSError("mine"), KeyboardInterrupt()])
def test_an_exception_in_progress_reaches_the_caller_unchanged(error, at, capfd):
    def progress(fraction):
        if fraction >= at:
            raise error

    with pytest.raises(type(error)) as raised:
        pl.Model(small(), progress=progress)
    assert raised.value is error
    assert capfd.readouterr() == ("", "")


def test_engine_text_goes_to_its_logger(caplog):
    with caplog.at_level(logging.INFO, "pyllama.engine"):
        pl.Model(small()).close()
    assert {record.name for record in caplog.records} == {"pyllama.engine"}
    assert "tiny-llama" in caplog.text


def test_loading_prints_nothing_and_loses_nothing_of_another_thread():
    script = """
        import itertools, os, sys, threading, time, pyllama as pl
        os.dup2(1, 2)
        done = threading.Event()

        def talk():
            for number in itertools.takewhile(lambda _: not done.wait(0.001), itertools.count()):
                os.write(1 + number % 2, b"%d " % number)

        (talker := threading.Thread(target=talk)).start()
        for _ in range(3):
            pl.Context(pl.Model(sys.argv[1]), n_ctx=64, threads=1)
        done.set()
    """
    words = run_python(script, tiny_model("llama")).split()
    assert len(words) > 10
    assert words == [str(number) for number in range(len(words))]
