import subprocess
import sys
from pathlib import Path

import pytest

from pyllama.errors import InvalidArgumentError, ModelError
from pyllama.sources import resolve


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize("name", ["a.gguf", "my models/żółw 語.GGUF", "sha256-1f", "odd:Q8_0"])
def test_a_file_is_taken_as_it_is(tmp_path, monkeypatch, name):
    touch(tmp_path, name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    assert resolve(f"~/{name}") == resolve(Path("~", name)) == tmp_path / name
    monkeypatch.chdir(tmp_path)
    assert resolve(name) == tmp_path / name


def test_links_are_kept_and_any_shard_names_the_first(tmp_path):
    touch(tmp_path, "blob", "m-00002-of-00002.gguf")
    first = tmp_path / "m-00001-of-00002.gguf"
    first.symlink_to(tmp_path / "blob")
    assert resolve(first) == resolve(tmp_path / "m-00002-of-00002.gguf") == first
    assert resolve(tmp_path) == first


@pytest.mark.parametrize(
    "source",
    ["models/x.gguf", "x.gguf", "./a/b", "../a/b", "/a/b", "~/a/b", "~nobody9/a", "a b/c:Q8_0"],
)
def test_a_missing_path_is_not_looked_for_on_the_hub(source, hub):
    with pytest.raises(ModelError, match=r"^no such file or folder"):
        resolve(source)


def test_what_looks_like_a_repository_may_be_plainly_local(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(touch(tmp_path, "models/llama/other.gguf"))
    for source in ("models/llama/x.gguf", Path("org/repo")):
        with pytest.raises(ModelError, match=r"^no such file or folder"):
            resolve(source)
    assert resolve("models/llama").name == "other.gguf"


def test_a_bare_name_gets_a_hint():
    with pytest.raises(ModelError, match="org/repo"):
        resolve("llama3")


@pytest.mark.parametrize("source", [None, 3, b"a.gguf", ["a.gguf"], "", "  ", "a\0.gguf"])
def test_what_is_no_source(source):
    with pytest.raises(InvalidArgumentError, match="source must be"):
        resolve(source)


def test_bad_progress_is_refused_even_with_nothing_to_report(tmp_path):
    with pytest.raises(InvalidArgumentError, match="progress"):
        resolve(touch(tmp_path, "a.gguf"), progress="yes")


@pytest.mark.parametrize(
    ("names", "suffix", "chosen"),
    [
        (["only.gguf", "README.md", "._only.gguf"], "", "only.gguf"),
        (["m-Q8_0.gguf", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-f16.gguf"], "", "m-Q4_K_M.gguf"),
        (["m-Q2_K.gguf", "m-Q8_0.gguf", "m-F16.gguf"], "", "m-Q8_0.gguf"),
        (["m-BF16.gguf", "mmproj-m-Q8_0.gguf", "imatrix_m.gguf"], "", "m-BF16.gguf"),
        (["m.Q8_0.gguf", "m.Q4_K_M.gguf"], ":q8_0", "m.Q8_0.gguf"),
        (["m-Q6_K_L.gguf", "m-Q6_K.gguf"], ":Q6_K", "m-Q6_K.gguf"),
        (["m-bf16.gguf", "m-fp16.gguf"], ":F16", "m-fp16.gguf"),
        (["m-IQ4_XS.gguf", "m-UD-Q4_K_XL.gguf"], ":ud-q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        (["Q8_0/m.gguf", "Q4_0/m.gguf"], ":Q8_0", "Q8_0/m.gguf"),
        (["m-q8_0.gguf", "m-q8_0-00001-of-00002.gguf"], "", "m-q8_0.gguf"),
    ],
)
def test_choosing_in_a_folder(tmp_path, names, suffix, chosen):
    assert resolve(f"{touch(tmp_path, *names)}{suffix}") == tmp_path / chosen


@pytest.mark.parametrize(
    ("names", "suffix", "message"),
    [
        ([], "", "holds no model: there is no GGUF file"),
        (["mmproj-F16.gguf"], "", "holds no model.*projector"),
        (["config.json", "pytorch_model.bin"], "", "only safetensors"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "adapter"),
        (["model.safetensors"], "", "no config.json"),
        (["config.json"], "", "no model.safetensors"),
        (["a-Q4_K_M.gguf", "b-Q8_0.gguf"], "", "several models.*a-Q4_K_M.gguf, b-Q8_0.gguf"),
        (["m-Q2_K.gguf", "m-IQ1_S.gguf"], "", "several models"),
        (["m-Q8_0.gguf", "m-f16.gguf"], ":Q5_K_M", "no Q5_K_M file. It has: F16, Q8_0"),
        (["m.gguf"], "/m.gguf:Q8_0", "is a file"),
        (["model.safetensors"], "/model.safetensors", "Name its folder"),
    ],
)
def test_no_clear_choice_in_a_folder(tmp_path, names, suffix, message):
    with pytest.raises(ModelError, match=message):
        resolve(f"{touch(tmp_path, *names)}{suffix}")


def test_a_local_file_needs_no_slow_import(tmp_path):
    script = "import sys, pyllama.sources as s; s.resolve(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", script, touch(tmp_path, "a.gguf") / "a.gguf"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "pyllama.sources" in loaded
    assert not loaded & {"huggingface_hub", "gguf", "tokenizers", "filelock", "tqdm"}
