"""Where the engine puts a model, on the devices of stand_in.c."""

import shutil

import pytest
from plugin_tools import run, small
from tiny_lora import tiny_lora
from tiny_projectors import tiny_projector

import pyllama as pl


@pytest.fixture
def gpus(plant, monkeypatch):
    plant()
    return lambda letters: monkeypatch.setenv("GGML_STAND_IN", letters)


def test_devices_splits_and_experts(gpus):
    gpus("gidg")
    script = """
        def shares(path=small, **settings):
            return pl.inspect(path, n_ctx=64, **settings).memory.by_device

        assert names(pl.devices()) == ["CPU", "GPU0", "GPU1", "GPU2", "GPU3"]
        model = pl.Model(small)
        assert (names(model.devices), model.gpu_layers) == (["GPU0", "GPU3"], model.n_layer + 1)
        assert agrees_with_cpu(model)

        model = pl.Model(small, devices=["gpu1"], gpu_layers=1)
        assert (names(model.devices), model.gpu_layers) == (["GPU1"], 1) and agrees_with_cpu(model)
        assert set(shares(devices=["GPU1"])) == {"CPU", "GPU1"}
        assert set(shares(devices=["CPU"])) == set(shares(gpu_layers=0)) == {"CPU"}
        assert set(shares(split_mode="none", main_gpu=1)) == {"CPU", "GPU3"}
        assert set(shares(tensor_split=[0, 1])) == {"CPU", "GPU3"}
        assert shares(tensor_split=[3, 1])["GPU0"] > shares(tensor_split=[1, 3])["GPU0"]

        assert len(pl.Model(small, vocab_only=True, gpu_layers=1).vocab) == len(model.vocab)

        experts = arguments[0]
        on_gpu = [shares(experts, devices=["GPU0"], cpu_experts=n)["GPU0"] for n in (0, 1, True)]
        assert on_gpu[0] > on_gpu[1] > on_gpu[2]
        assert agrees_with_cpu(pl.Model(experts, cpu_experts=True))

        for words, settings in {
            "3 shares, for 2 devices": {"tensor_split": [1, 1, 1]},
            "less than 2": {"main_gpu": 2},
            "only the CPU was chosen": {"devices": ["CPU"], "gpu_layers": 1},
        }.items():
            assert words in refusal(pl.InvalidArgumentError, pl.Model, small, **settings)
        assert "CPU, GPU0" in refusal(pl.BackendError, pl.Model, small, devices=["GPU9"])
    """
    run(script, small("gpt-oss"))


def test_an_adapter_is_counted_where_the_layers_are(gpus):
    gpus("gg")
    script = """
        def added(**settings):
            plain, tuned = (
                pl.inspect(small, n_ctx=64, adapters=each, **settings).memory.by_device
                for each in (None, arguments[0])
            )
            return {name: tuned[name] - plain[name] for name in tuned if tuned[name] > plain[name]}

        size, layers = pl.inspect(arguments[0]).weight_bytes, pl.inspect(small).n_layer
        assert added(tensor_split=[0, 1]) == {"GPU1": size}
        assert added(gpu_layers=1) == {"CPU": size}  # only the output
        half = added(devices=["GPU0"], gpu_layers=1 + layers // 2)
        assert half == {"CPU": size // 2, "GPU0": size // 2}
    """
    run(script, tiny_lora())


def test_auto_offloads_what_fits_and_a_fork_falls_back_to_the_cpu(gpus):
    gpus("i")
    run("""
        def layers_with(room):
            os.environ["GGML_STAND_IN_FREE"] = str(2**30 + room)  # the first GiB is left free
            model = pl.Model(small, fit_tokens=4096)
            assert agrees_with_cpu(model)
            return model.gpu_layers

        whole = pl.inspect(small, n_ctx=4096, gpu_layers="all")
        needed = whole.memory.by_device["GPU0"]
        cache = whole.memory.cache
        assert layers_with(0) == 0 < layers_with(needed - cache // 4) < whole.gpu_layers
        assert layers_with(2 * needed) == whole.gpu_layers

        os.environ["GGML_STAND_IN_FREE"] = "1000"
        assert "on GPU0" in refusal(pl.BackendError, pl.Model, small, gpu_layers="all")

        def check():
            model, (warning,) = warned(pl.Model, small)
            assert "before the fork" in warning and names(model.devices) == ["CPU"]
            assert "spawn" in refusal(pl.BackendError, pl.Model, small, devices=["GPU0"])

        in_fork(check)
    """)


def test_auto_keeps_room_for_adapters_and_a_projector_of_any_name(gpus, tmp_path):
    gpus("g")
    script = """
        def layers_with(room, **keywords):
            os.environ["GGML_STAND_IN_FREE"] = str(2**30 + room)
            with pl.LLM(small, n_ctx=256, parallel=1, threads=1, **keywords) as llm:
                return llm.model.gpu_layers

        whole = pl.inspect(small, n_ctx=256, gpu_layers="all")
        needed = whole.memory.by_device["GPU0"]
        lora, projector = arguments
        assert layers_with(needed) == whole.gpu_layers
        assert layers_with(needed, adapters=iter([lora])) < whole.gpu_layers
        assert layers_with(needed + pl.inspect(lora).weight_bytes, adapters=lora) == whole.gpu_layers
        assert layers_with(needed, projector=projector) < whole.gpu_layers
        assert layers_with(needed, projector=projector, projector_gpu=False) == whole.gpu_layers
    """
    run(script, tiny_lora(), shutil.copy(tiny_projector("vision"), tmp_path / "eyes.gguf"))


def test_an_llm_that_is_kept_on_the_cpu_starts_no_driver(gpus):
    gpus("g")
    run("""
        for settings in ({"gpu_layers": 0}, {"devices": ["CPU"]}):
            pl.LLM(small, n_ctx=64, threads=1, **settings).close()
        assert pl.capi.lib.ggml_backend_dev_count() == 1 < len(pl.devices())
    """)


@pytest.mark.parametrize(
    "settings",
    [
        {"rpc": ["localhost:0"]},
        {"rpc": ["localhost:65536"]},
        {"rpc": ["http://localhost:1"]},
        {"rpc": ["[::1]:1"]},
        {"rpc": ["localhost", "LOCALHOST:50052"]},
        {"rpc": ["localhost"], "gpu_layers": 0},
        {"tensor_split": [0, 0]},
        {"tensor_split": [1, float("nan")]},
        {"cpu_experts": -1},
    ],
    ids=str,
)
def test_bad_settings_name_their_keyword(settings):
    with pytest.raises(pl.InvalidArgumentError, match=next(iter(settings))):
        pl.Model(small(), **settings)
