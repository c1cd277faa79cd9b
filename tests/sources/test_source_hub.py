import contextlib
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants
from sources.references.tiny_checkpoints import edit_json, write_checkpoint, write_json

from pyllama.errors import ModelError
from pyllama.sources import resolve

SHARDS = [f"Q6_K/m-Q6_K-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
FILES = ["README.md", "m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "old/ż m.gguf", *SHARDS]
PAGE = "https://huggingface.co/org/repo"


@pytest.fixture
def hub(hub):
    hub.publish("org/repo", FILES)
    hub.publish("org/repo", ["next-Q8_0.gguf"], branch="next")
    hub.publish("org/repo", ["proposed-Q8_0.gguf"], branch="refs/pr/4")
    return hub


@pytest.fixture(
    params=["HF_HUB_OFFLINE", "no connection", "server error", "empty reply", "bad token"]
)
def go_offline(request, hub, monkeypatch):
    return {
        "HF_HUB_OFFLINE": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
        "no connection": hub.stop,
        "server error": lambda: setattr(hub, "failure", 503),
        "empty reply": lambda: setattr(hub, "failure", 200),
        "bad token": lambda: setattr(hub, "failure", 403),
    }[request.param]


def in_a_child(source):
    """Resolve in a fresh process, and give the modules that it loaded and its stderr."""
    script = "import sys, pyllama.sources as s; s.resolve(sys.argv[1]); print(*sys.modules)"
    child = subprocess.run([sys.executable, "-c", script, source], text=True, capture_output=True)
    assert child.returncode == 0, child.stderr
    return set(child.stdout.split()), child.stderr


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("org/repo", "m-Q4_K_M.gguf"),
        ("org/repo/", "m-Q4_K_M.gguf"),
        ("org/repo:q8_0", "m-Q8_0.gguf"),
        ("org/repo/m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("org/repo/mmproj-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"),
        ("org/repo/old/ż m.gguf", "old/ż m.gguf"),
        ("org/repo@next:Q8_0", "next-Q8_0.gguf"),
        ("hf.co/org/repo:Q8_0", "m-Q8_0.gguf"),
        (PAGE, "m-Q4_K_M.gguf"),
        (f"{PAGE}:Q8_0", "m-Q8_0.gguf"),
        (f"{PAGE}?show_file_info=m-Q8_0.gguf", "m-Q8_0.gguf"),
        (f"{PAGE}/blob/main/old/%C5%BC%20m.gguf", "old/ż m.gguf"),
        (f"{PAGE}/resolve/main/m-Q8_0.gguf?download=true", "m-Q8_0.gguf"),
        (f"{PAGE}/tree/main/old", "old/ż m.gguf"),
        (f"{PAGE}/tree/next", "next-Q8_0.gguf"),
        (f"{PAGE}/tree/refs%2Fpr%2F4", "proposed-Q8_0.gguf"),
    ],
)
def test_each_form_fetches_just_its_file(hub, source, name):
    assert resolve(source).read_text(encoding="utf-8") == name
    resolve(source)
    assert hub.downloads == [name]


@pytest.mark.parametrize("source", ["org/repo:Q6_K", "org/repo/Q6_K", f"org/repo/{SHARDS[1]}"])
def test_shards_lie_together_under_their_own_names(hub, source):
    first = resolve(source)
    assert first.as_posix().endswith(SHARDS[0])
    assert [path.read_text() for path in sorted(first.parent.iterdir())] == SHARDS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("org/typo", "no such file or folder, and no such repository"),
        ("org/gated", "gated.*HF_TOKEN"),
        ("org/forbidden", "did not deliver.*403 Forbidden"),
        ("org/repo@v9", "no such branch"),
        ("org/repo:Q3_K_S", "no Q3_K_S file. It has: Q4_K_M, Q6_K, Q8_0"),
        ("org/repo/typo.gguf", "no file typo.gguf. It has: .*m-Q8_0.gguf"),
        ("org/repo/m-Q8_0.gguf:Q4_0", "is a file"),
        ("org/repo/README.md", "is no GGUF file"),
        ("org/repo/typo", "holds no model"),
        ("org/short", "no file m-00002-of-00002.gguf"),
        ("org/two", "several models.*a-Q4_K_M.gguf, b-Q4_K_M.gguf"),
        ("https://example.org/a/b.gguf", "not the address of a model on the hub"),
        ("https://huggingface.co/datasets/org/repo", "dataset"),
    ],
)
def test_failures_name_their_cause(hub, source, message):
    hub.publish("org/gated", ["m.gguf"])
    hub.gated.add("org/gated")
    hub.publish("org/forbidden", ["m.gguf"])
    hub.forbidden.add("org/forbidden")
    hub.publish("org/short", ["m-00001-of-00002.gguf"])
    hub.publish("org/two", ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"])
    with pytest.raises(ModelError, match=message):
        resolve(source)
    assert not hub.downloads


def test_offline_with_a_warm_cache(hub, checkpoint, go_offline, caplog):
    hub.publish("org/tiny", checkpoint)
    sources = ["org/repo", "org/repo:q6_k", "org/repo/old/ż m.gguf", "org/repo@next", "org/tiny"]
    online = [resolve(source) for source in sources]
    go_offline()
    assert [resolve(source) for source in sources] == online
    assert resolve("org/tiny:F32").exists()
    assert not [record for record in caplog.records if record.name.startswith("huggingface")]


def test_offline_with_a_cold_cache(hub, go_offline):
    resolve("org/repo:Q6_K").with_name(SHARDS[2].partition("/")[2]).unlink()
    go_offline()
    for source in ("org/other", "org/repo:Q8_0", "org/repo/m-Q8_0.gguf", "org/repo:Q6_K"):
        with pytest.raises(ModelError, match="the hub cannot be reached"):
            resolve(source)


def test_a_cached_model_outlives_its_repository(hub):
    path = resolve("org/repo")
    del hub.repositories["org/repo"]
    assert resolve("org/repo") == path
    with pytest.raises(ModelError, match="no such repository"):
        resolve("org/repo/m-Q8_0.gguf")


def test_an_unchanged_repository_costs_one_request(hub):
    resolve("org/repo")
    hub.listings = 0
    resolve("org/repo")
    assert hub.listings == 1


def test_xets_failure_is_ours_and_does_not_hide_the_callbacks(hub, monkeypatch):
    def download(*_, tqdm_class, **__):
        with contextlib.suppress(KeyError):
            tqdm_class(total=2).update(1)
        raise RuntimeError("CAS service error")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ModelError, match=r"m-Q4_K_M\.gguf: CAS service error"):
        resolve("org/repo")
    with pytest.raises(KeyError):
        resolve("org/repo", progress={}.__getitem__)


def test_progress_runs_once_over_all_shards(hub):
    seen = []
    resolve("org/repo:Q6_K", progress=seen.append)
    assert seen == pytest.approx([1 / 3, 2 / 3, 1, 1])


def test_a_bar_only_when_asked(hub, checkpoint, capsys):
    hub.publish("org/tiny", checkpoint)
    resolve("org/tiny", progress=True)
    output = capsys.readouterr()
    assert "Downloading org/tiny" in output.err
    assert "Importing tiny" in output.err
    assert output.out == ""


@pytest.mark.parametrize("error", [KeyError("mine"), BrokenPipeError("mine")])
def test_an_error_in_the_callback_reaches_the_caller(hub, error):
    def fail(fraction):
        raise error

    with pytest.raises(type(error)) as caught:
        resolve("org/repo", progress=fail)
    assert caught.value is error
    assert resolve("org/repo").read_text() == "m-Q4_K_M.gguf"


def test_a_checkpoint_is_silent_and_once_imported_needs_no_importer(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "tiny", "mistral")
    (folder / "consolidated.safetensors").touch()
    (folder / "modeling.py").touch()
    hub.publish("org/tiny", folder)
    cold, cold_output = in_a_child("org/tiny")
    warm, warm_output = in_a_child("org/tiny")
    assert {"gguf", "tokenizers"} <= cold - warm
    assert cold_output == warm_output == ""
    assert not {"consolidated.safetensors", "modeling.py"} & set(hub.downloads)


def test_each_commit_is_imported_for_itself(hub, checkpoint):
    commit = hub.publish("org/tiny", checkpoint)
    first = resolve("org/tiny")
    edit_json(checkpoint / "config.json", rope_theta=123.0)
    hub.publish("org/tiny", checkpoint)
    assert resolve("org/tiny").read_bytes() != first.read_bytes()
    assert resolve(f"org/tiny@{commit}") == first


def test_a_stale_index_beside_whole_weights_is_ignored(hub, checkpoint):
    write_json(checkpoint / "model.safetensors.index.json", {"weight_map": {"a": "gone"}})
    hub.publish("org/tiny", checkpoint)
    assert resolve("org/tiny").read_bytes() == resolve(checkpoint).read_bytes()


def test_a_checkpoint_in_a_sub_folder(hub, checkpoint):
    hub.publish("org/runs", {f"a/b/{p.name}": p.read_bytes() for p in checkpoint.iterdir()})
    assert resolve("org/runs/a/b").read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize(
    ("changes", "suffix"), [({"architectures": ["Madeup9"]}, ""), ({}, ":Q9_Z")]
)
def test_weights_are_not_fetched_in_vain(hub, checkpoint, changes, suffix):
    edit_json(checkpoint / "config.json", **changes)
    hub.publish("org/tiny", checkpoint)
    with pytest.raises(ModelError, match="cannot be imported"):
        resolve(f"org/tiny{suffix}")
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


COMPANIONS = ["dflash-m-Q4_K_M.gguf", "eagle3-m-Q4_K_M.gguf", "MTP/m-Q4_K_M.gguf", "imatrix.gguf"]
DYNAMIC = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-MXFP4_MOE.gguf"]


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        ([*COMPANIONS, "m-Q8_0.gguf"], "", "m-Q8_0.gguf"),
        ([*COMPANIONS, "m.gguf"], "", "m.gguf"),
        (["m-MTP-Q4_K_M.gguf", "m.imatrix.gguf"], "", "m-MTP-Q4_K_M.gguf"),
        (["m-imatrix-IQ4_XS.gguf"], "", "m-imatrix-IQ4_XS.gguf"),
        (DYNAMIC, "", "m-Q4_K_M.gguf"),
        (DYNAMIC, ":Q4_K_M", "m-Q4_K_M.gguf"),
        (DYNAMIC, ":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (DYNAMIC[1:], ":Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (DYNAMIC, ":MXFP4_MOE", "m-MXFP4_MOE.gguf"),
    ],
)
def test_repositories_as_publishers_lay_them_out(hub, files, tag, chosen):
    hub.publish("org/other", files)
    assert resolve(f"org/other{tag}").read_text(encoding="utf-8") == chosen
