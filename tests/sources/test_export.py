"""convert and quantize."""

import sys
from subprocess import PIPE, Popen

import gguf
import psutil
import pytest
from sources.references.gguf_summary import metadata, summarize
from sources.references.tiny_checkpoints import edit_json
from support import wait_until

from pyllama.errors import InvalidArgumentError, ModelError
from pyllama.sources import convert, quantize, resolve
from pyllama.sources.upstream import child

PAUSING = """
import sys
from pyllama import sources

def pause(fraction):
    if fraction > 0.5:
        print("halfway", flush=True)
        sys.stdin.read()

getattr(sources, sys.argv[1])(*sys.argv[2:], "Q8_0", progress=pause)
"""


@pytest.fixture
def old(tmp_path):
    """A file to write over, alone in its folder."""
    path = tmp_path / "ż out" / "model {x}.gguf"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


@pytest.fixture
def f16(checkpoint):
    return resolve(f"{checkpoint}:F16")


@pytest.fixture(params=[convert, quantize])
def job(request, checkpoint, f16):
    return request.param, checkpoint if request.param is convert else f16


def assert_untouched(old):
    assert list(old.parent.iterdir()) == [old]
    assert old.read_bytes() == b"old"


def file_type(path):
    return gguf.LlamaFileType(metadata(path)["general.file_type"]).name.removeprefix("MOSTLY_")


@pytest.mark.parametrize(
    ("suffix", "quant", "kind"), [("", None, "Q8_0"), ("", "bf16", "BF16"), (":f16", None, "F16")]
)
def test_convert_writes_what_an_import_would(checkpoint, old, models, suffix, quant, kind):
    assert convert(f"{checkpoint}{suffix}", str(old), quant) == old
    assert not models.exists()
    assert old.read_bytes() == resolve(f"{checkpoint}:{kind}").read_bytes()
    assert list(old.parent.iterdir()) == [old]


def test_convert_from_the_hub_passes_over_a_ready_gguf(hub, checkpoint, old):
    (checkpoint / "tiny-Q8_0.gguf").touch()
    hub.publish("org/tiny", checkpoint)
    assert file_type(convert("org/tiny", old)) == "Q8_0"


def test_quantize_in_place_with_progress(checkpoint, old, f16, monkeypatch, capfd):
    expected = summarize(resolve(f"{checkpoint}:Q4_0"))
    old.write_bytes(f16.read_bytes())
    monkeypatch.chdir(old.parent)
    seen = []
    assert quantize(old.name, old.name, "q4_0", progress=seen.append) == old
    assert (file_type(old), summarize(old)) == ("Q4_0", expected)
    assert (seen[0], seen[-1], seen) == (0, 1, sorted(seen))
    assert len(set(seen)) == 1 + len(expected[1])
    assert capfd.readouterr() == ("", "")


def test_quantizing_over_a_link_spares_its_target(f16, tmp_path):
    before = f16.read_bytes()
    (link := tmp_path / "link.gguf").symlink_to(f16)
    quantize(link, link, "Q8_0")
    assert f16.read_bytes() == before != link.read_bytes()


def test_only_q8_0_is_quantized_again(checkpoint, old, tmp_path):
    small = quantize(resolve(checkpoint), tmp_path / "small.gguf", "Q4_0")
    assert file_type(small) == "Q4_0"
    with pytest.raises(ModelError, match="quantized already"):
        quantize(small, old, "Q8_0")
    assert_untouched(old)


def test_a_file_on_which_the_engine_aborts(f16, old):
    reader = gguf.GGUFReader(f16, "r+")
    field = reader.fields["llama.block_count"]
    field.parts[field.data[0]][0] = 9999
    reader.data.flush()
    with pytest.raises(ModelError, match=r"cannot quantize.*ended with.*GGML_ASSERT"):
        quantize(f16, old, "Q8_0")
    assert_untouched(old)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), BrokenPipeError("mine")])
def test_an_interruption_keeps_the_old_file(job, old, error):
    def interrupt(fraction):
        if fraction > 0.5:
            raise error

    function, source = job
    with pytest.raises(type(error)) as caught:
        function(source, old, "Q8_0", progress=interrupt)
    assert caught.value is error
    assert_untouched(old)


def test_a_kill_keeps_the_old_file_and_the_next_run_clears_up(job, old, checkpoint):
    function, source = job
    command = [sys.executable, "-c", PAUSING, function.__name__, source, old]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True) as paused:
        assert paused.stdout.readline() == "halfway\n"
        other = convert(checkpoint, old.with_name("other.gguf"))
        paused.kill()
    assert old.read_bytes() == b"old"
    assert len(list(old.parent.iterdir())) == 3  # its scratch folder was left alone while it lived
    convert(checkpoint, other)
    assert set(old.parent.iterdir()) == {old, other}


def test_a_frozen_program_does_not_start_itself_to_convert(checkpoint, old, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    edit_json(checkpoint / "config.json", architectures=["MambaForCausalLM"])
    with pytest.raises(ModelError, match="frozen program cannot run"):
        convert(checkpoint, old)
    assert_untouched(old)


def test_a_child_ends_with_its_parent(tmp_path):
    (tmp_path / "convert_hf_to_gguf.py").write_text(
        "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    )
    script = (
        f"import sys, {child.__name__} as child;"
        "child.run([sys.argv[1], '{}'], sys.argv[1], lambda n: print(n, flush=True), {})"
    )
    with Popen([sys.executable, "-c", script, tmp_path], stdout=PIPE) as parent:
        orphan = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_until(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE, 10)


@pytest.mark.parametrize(
    ("dst", "kind", "message"),
    [
        ("a.gguf", "Q9", "must be one of .*Q4_K_M"),
        ("a.gguf", "IQ2_XXS", "must be one of"),
        ("a.gguf", 7, "must be one of"),
        (None, "F16", "dst must be"),
        ("gone/a.gguf", "F16", "cannot write .*gone"),
        (".", "F16", "is a folder"),
        ("tiny/model.safetensors", "F16", "names a safetensors model's file"),
    ],
)
def test_bad_arguments(job, tmp_path, monkeypatch, dst, kind, message):
    monkeypatch.chdir(tmp_path)
    function, source = job
    with pytest.raises(InvalidArgumentError, match=message):
        function(source, dst, kind)


def test_what_convert_refuses(checkpoint, f16, old):
    with pytest.raises(ModelError, match="use quantize"):
        convert(f16, old)
    with pytest.raises(ModelError, match="holds no safetensors model"):
        convert(old.parent, old)
    with pytest.raises(InvalidArgumentError, match="ends in :F16"):
        convert(f"{checkpoint}:F16", old, "Q8_0")
    with pytest.raises(ModelError, match="has no projector"):
        convert(checkpoint, old, projector=True)
    edit_json(checkpoint / "config.json", num_hidden_layers=3)
    with pytest.raises(ModelError, match="lacks the tensor"):
        convert(checkpoint, old)
    assert_untouched(old)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: b"junk", "not a GGUF file"), (lambda data: data[:-99], "cut short")],
)
def test_quantize_refuses_a_damaged_file(f16, old, damage, message):
    f16.write_bytes(damage(f16.read_bytes()))
    with pytest.raises(ModelError, match=message):
        quantize(f16, old, "Q8_0")
    assert_untouched(old)
