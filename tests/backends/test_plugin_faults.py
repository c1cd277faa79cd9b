"""Whatever is wrong with a plugin or its driver is explained, and the CPU keeps working."""

import json

import pytest
from plugin_tools import run, state

import pyllama as pl
from pyllama.backends import hardware, plugins, store
from pyllama.cli import main

OTHER_STAMP = store.STAMP[:-5] + "0000)"


def of_another_pin(content):
    return content.replace(store.STAMP.encode(), OTHER_STAMP.encode())


def test_a_sound_plugin_is_ready(plant):
    path = plant()
    assert state("vulkan") == pl.backends.Backend("vulkan", "ready", path)


def test_a_plugin_of_another_pin_names_both(plant):
    plant(edit=of_another_pin)
    backend = state("vulkan")
    assert backend.state == "broken"
    assert f"built for {OTHER_STAMP}, and this is {store.STAMP}" in backend.reason
    assert "`pyllama backend install vulkan`" in backend.reason


def test_after_an_upgrade_the_old_plugin_is_left_alone(plant, monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(store, "STAMP", OTHER_STAMP)
        old = plant(edit=of_another_pin)
    backend = state("vulkan")
    assert (backend.state, backend.path) == ("missing", None)
    assert "only for another version" in backend.reason
    assert not pl.backends.remove("vulkan")
    assert old.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + b"\xff"],
    ids=["empty", "cut", "one byte"],
)
def test_damage_is_found_even_after_a_passed_trial(plant, damage):
    path = plant()
    assert plugins.examine("vulkan").state == "ready"
    path.write_bytes(damage(path.read_bytes()))
    backend = plugins.examine("vulkan")
    assert backend.state == "broken"
    assert backend.reason == f"{path} is damaged: run `pyllama backend install vulkan`"


def test_a_trial_is_repeated_only_when_the_drivers_settings_change(plant, monkeypatch):
    plant()
    assert plugins.examine("vulkan").state == "ready"
    with monkeypatch.context() as patch:
        patch.setattr(plugins.trials, "run", None)
        assert plugins.examine("vulkan").state == "ready"
    monkeypatch.setenv("GGML_STAND_IN", "crash")
    assert plugins.examine("vulkan").state == "broken"


@pytest.mark.parametrize(
    ("driver", "expected", "words"),
    [
        ("crash", "broken", "ended with SIGABRT"),
        ("hang", "broken", "did not answer in time"),
        ("", "unusable", "(it found no device): it needs a GPU, and a Vulkan driver"),
    ],
)
def test_a_bad_driver_is_explained(plant, monkeypatch, driver, expected, words):
    plant()
    monkeypatch.setenv("GGML_STAND_IN", driver)
    if driver == "hang":
        monkeypatch.setattr(plugins, "_TRIAL_SECONDS", 0.2)
    backend = state("vulkan")
    assert backend.state == expected
    assert words in backend.reason


def test_the_cpu_works_beside_broken_plugins_and_a_mended_one_is_noticed(plant, monkeypatch):
    plant("vulkan")
    plant("metal", of_another_pin)
    plant("cuda").write_bytes(b"damaged")
    monkeypatch.setenv("GGML_STAND_IN", "crash")
    run("""
        from pyllama.backends import store
        from pyllama.cli import main

        model, (warning,) = warned(pl.Model, small)
        for words in ("running on the CPU", "is damaged", "was built for", "SIGABRT"):
            assert words in warning
        assert names(model.devices) == ["CPU"] and agrees_with_cpu(model)
        assert "SIGABRT" in refusal(pl.BackendError, pl.Model, small, gpu_layers="all")
        sys.stderr = sys.stdout
        assert main(["doctor"]) == 1

        os.environ["GGML_STAND_IN"] = "g"
        store.find("vulkan").touch()  # a new build may have the same bytes, and so the same name
        assert names(pl.Model(small).devices) == ["GPU0"]
    """)


@pytest.mark.parametrize(
    ("files", "suited"),
    [
        ({}, None),
        ({"dev/nvidia0": ""}, "cuda"),
        ({"dev/nvidiactl": ""}, None),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, "cuda"),
        (
            {"dev/dri/renderD128": "", "sys/class/drm/renderD128/device/vendor": "0x1002\n"},
            "vulkan",
        ),
        ({"dev/dri/renderD128": "", "sys/class/drm/renderD128/device/vendor": "0x1af4\n"}, None),
        ({"sys/class/drm/renderD128/device/vendor": "0x1002\n"}, None),
    ],
)
def test_a_gpu_is_noticed_by_its_traces(add_to_machine, monkeypatch, files, suited):
    monkeypatch.setattr(hardware.platform, "system", lambda: "Linux")
    for name, text in files.items():
        add_to_machine(name, text)
    assert hardware.suited_backend() == suited


def test_a_gpu_without_its_plugin_warns_once_with_the_command(add_to_machine):
    add_to_machine("dev/nvidia0")
    run("""
        from pyllama.cli import main

        for chosen in ({"gpu_layers": 0}, {"devices": ["cpu"]}, {"vocab_only": True}):
            pl.Model(small, **chosen)
        _, (warning,) = warned(pl.Model, small)
        assert "`pyllama backend install cuda`" in warning
        assert agrees_with_cpu(pl.Model(small))
        for chosen in ({"gpu_layers": 1}, {"devices": ["CUDA0"]}, {"tensor_split": [1]}):
            assert "backend install cuda" in refusal(pl.BackendError, pl.Model, small, **chosen)
        assert "backend install rpc" in refusal(pl.BackendError, pl.Model, small, rpc=["localhost"])
        sys.stderr = sys.stdout
        assert main(["doctor"]) == 1
    """)


def test_doctor_passes_a_machine_with_only_a_cpu(cache):
    output = run("""
        from pyllama.cli import main

        assert main(["doctor", "--json"]) == main(["doctor"]) == 0
    """)
    data, _, table = output.partition("\n")
    info = json.loads(data)
    assert info["commit"] in store.STAMP
    assert [device["kind"] for device in info["devices"]] == ["cpu"]
    assert {backend["state"] for backend in info["backends"]} == {"missing"}
    for words in (info["commit"], info["cpu_variant"], "Device CPU", "backend install vulkan"):
        assert words in table


def test_list_and_remove(plant, capsys):
    path = plant()
    assert main(["backend", "list", "--json"]) == 0
    listed = {backend["name"]: backend for backend in json.loads(capsys.readouterr().out)}
    assert listed["vulkan"] == {"name": "vulkan", "state": "ready", "path": str(path), "reason": ""}
    assert listed["cuda"]["state"] == "missing"

    for note in ("Removed vulkan.\n", "vulkan was not installed.\n"):
        assert main(["backend", "remove", "vulkan"]) == 0
        assert capsys.readouterr().err == note
    assert main(["backend", "list"]) == 0
    assert "vulkan  missing: it is not installed" in capsys.readouterr().out
    assert not path.exists()
