"""Whatever devices are present, and the real CUDA plugin. ci/backends.sh prepares both."""

import json
import os
import subprocess

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from plugin_tools import PYLLAMA, run, small, state
from support import SMOLLM, TESTS, fresh_logprobs

import pyllama as pl
from pyllama.backends import hardware, store

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

CHAT = json.loads((TESTS / "fixtures/smollm2_reference.json").read_text("utf-8"))["chat"]
# GPUs multiply in half precision, even for an F32 model.
TOLERANCE = 0.05


@pytest.fixture
def gpu():
    if not (found := [device.name for device in pl.devices() if "gpu" in device.kind]):
        pytest.skip("there is no GPU")
    return found[0]


@pytest.fixture
def cuda_plugin():
    return store.find("cuda") or pytest.skip("the cuda backend is not installed")


def test_smollm_with_every_layer_offloaded_agrees_with_the_cpu(gpu):
    replies = []
    for layers in (0, "auto"):
        with pl.LLM(f"{SMOLLM}:F16", n_ctx=256, threads=1, gpu_layers=layers) as llm:
            replies.append(llm.chat(CHAT["messages"], temperature=0, logprobs=5))
            assert llm.model.gpu_layers == (llm.model.n_layer + 1 if layers else 0)
            assert (llm.model.devices[0].kind == "cpu") == (layers == 0)
    on_cpu, on_gpu = replies
    assert on_gpu.text == on_cpu.text == CHAT["greedy_text"]
    ours, theirs = (
        [[value for _, value in row.top] for row in reply.logprobs] for reply in replies
    )
    print("largest difference:", difference := np.abs(np.subtract(ours, theirs)).max())
    # Vulkan also adds in half precision, which over 30 layers comes to 0.14, unless it is told not to.
    is_exact = gpu.startswith("Vulkan") and "GGML_VK_DISABLE_F16" in os.environ
    assert 0 < difference < (0.02 if is_exact else 0.25)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"gpu_layers": 2}),
        ("gemma3", {}),
        ("gpt-oss", {"cpu_experts": True}),
    ],
)
def test_other_placements_agree_with_the_cpu(gpu, architecture, settings):
    tokens = list(range(5, 25))
    expected = fresh_logprobs(pl.Model(small(architecture), gpu_layers=0), tokens)
    with pl.Model(small(architecture), devices=[gpu], **settings) as model:
        assert [device.name for device in model.devices] == [gpu]
        assert np.abs(fresh_logprobs(model, tokens) - expected).max() < TOLERANCE


def test_doctor_shows_the_gpu(gpu):
    result = subprocess.run([*PYLLAMA, "doctor"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"Device {gpu}" in result.stdout


def test_cuda_is_linked_whole(cuda_plugin):
    with cuda_plugin.open("rb") as file:
        elf = ELFFile(file)
        assert elf.get_section_by_name(".nv_fatbin").data_size > 10**6  # compressed kernels
        needed = {tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}
    if "libcuda.so.1" not in needed:  # the driver, which may be absent
        script = """
            import ctypes
            from pyllama.backends import cuda

            for library in (*cuda.libraries(), arguments[0]):
                opened = ctypes.CDLL(str(library), os.RTLD_NOW)
            print(opened.ggml_backend_init.__name__)
        """
        assert run(script, cuda_plugin) == "ggml_backend_init\n"


def test_cuda_without_a_driver_says_why_it_is_unusable(cuda_plugin):
    if hardware.suited_backend() == "cuda":
        pytest.skip("there is a driver")
    backend = state("cuda")
    assert backend.state == "unusable"
    assert "failed to initialize CUDA" in backend.reason
    assert "NVIDIA driver" in backend.reason
    run("assert agrees_with_cpu(pl.Model(small, devices=['CPU'])); pl.Model(small)")
