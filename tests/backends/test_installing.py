import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from plugin_tools import PYLLAMA, run, state
from support import wait_until

import pyllama as pl
from pyllama.backends import cuda, store

# The second step waits for as long as the file `hold` exists.
QUICK_PROJECT = """
cmake_minimum_required(VERSION 3.24)
project(quick NONE)
add_custom_command(OUTPUT ggml-first VERBATIM COMMAND sh -c "echo >> '{steps}'; touch ggml-first")
add_custom_command(OUTPUT bin/ggml-vulkan.plugin DEPENDS ggml-first VERBATIM
  COMMAND sh -c "while [ -e '{hold}' ]; do sleep 0.05; done; cp '{plugin}' bin/ggml-vulkan.plugin")
add_custom_target(ggml-vulkan DEPENDS bin/ggml-vulkan.plugin)
"""


class QuickKit:
    """Sources that take no time to build."""

    def __init__(self, folder, plugin):
        self.hold, self._steps = folder / "hold", folder / "steps"
        self.project = folder / "plugin/CMakeLists.txt"
        self.project.parent.mkdir(parents=True)
        self.project.write_text(
            QUICK_PROJECT.format(steps=self._steps, hold=self.hold, plugin=plugin)
        )

    @property
    def builds(self):
        return len(self._steps.read_text())


@pytest.fixture
def kit(cache, stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "KIT", tmp_path / "kit")
    kit = QuickKit(store.KIT, stand_in)
    yield kit
    kit.hold.unlink(missing_ok=True)


def test_it_builds_once_and_again_only_after_damage(kit):
    fractions = []
    backend = pl.backends.install("vulkan", progress=fractions.append)
    assert (backend.state, fractions) == ("ready", [0.5, 1])
    assert not store.work_folder("vulkan").exists()
    assert (pl.backends.install("vulkan"), kit.builds) == (backend, 1)
    backend.path.write_bytes(b"damaged")
    assert (pl.backends.install("vulkan"), kit.builds) == (backend, 2)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, PermissionError])
def test_an_interrupted_build_installs_nothing_and_goes_on_later(kit, kind):
    def interrupt(fraction):
        wait_until(lambda: journal.exists() and "ggml-first" in journal.read_text())
        raise kind

    journal = store.work_folder("vulkan") / "build/.ninja_log"
    kit.hold.touch()
    with pytest.raises(kind):
        pl.backends.install("vulkan", progress=interrupt)
    assert state("vulkan").state == "missing"
    kit.hold.unlink()
    assert (pl.backends.install("vulkan").state, kit.builds) == ("ready", 1)


def test_a_second_build_says_that_it_waits_and_takes_the_result(kit, caplog):
    kit.hold.touch()
    begun = threading.Event()
    with ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(pl.backends.install, "vulkan", progress=lambda _: begun.set())
            assert begun.wait(120)
            second = pool.submit(pl.backends.install, "vulkan")
            wait_until(lambda: "Another process is building the vulkan backend" in caplog.text)
        finally:
            kit.hold.unlink()
    assert first.result() == second.result()
    assert (first.result().state, kit.builds) == ("ready", 1)


def test_a_failed_build_quotes_its_error_and_remove_clears_it(kit):
    kit.project.write_text(kit.project.read_text() + "message(FATAL_ERROR unforeseen)")
    with pytest.raises(pl.BackendError, match=r"did not compile: .*unforeseen \(see .*log\.txt\)"):
        pl.backends.install("vulkan")
    assert not pl.backends.remove("vulkan")
    assert not store.work_folder("vulkan").exists()


def test_a_copy_without_sources_says_so(kit):
    shutil.rmtree(store.KIT)
    with pytest.raises(pl.BackendError, match="no sources"):
        pl.backends.install("vulkan")


@pytest.mark.parametrize("call", [pl.backends.install, pl.backends.remove])
@pytest.mark.parametrize("name", ["opencl", "../vulkan", "*", None])
def test_an_unknown_name_is_refused(cache, call, name):
    with pytest.raises(pl.InvalidArgumentError, match="vulkan"):
        call(name)
    assert not cache.exists()


def test_missing_build_tools_name_the_extra(kit, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(pl.BackendError, match=r"needs cmake, which the \[vulkan\] extra brings"):
        pl.backends.install("vulkan")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vulkan", "package glslc.*package libvulkan-dev.*package spirv-headers"),
        pytest.param("cuda", r"CUDA toolkit, which the \[cuda\] extra", marks=pytest.mark.slow),
    ],
)
def test_missing_packages_are_named(cache, monkeypatch, tmp_path, name, words):
    """CMake is made to search an empty system."""
    kinds = ("PROGRAM", "LIBRARY", "INCLUDE", "PACKAGE")
    modes = " ".join(f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in kinds)
    compilers = (
        f"-DCMAKE_C_COMPILER={shutil.which('cc')} -DCMAKE_CXX_COMPILER={shutil.which('c++')}"
    )
    monkeypatch.setenv("CMAKE_ARGS", f"-DCMAKE_FIND_ROOT_PATH={tmp_path}/empty {modes} {compilers}")
    monkeypatch.setattr("pyllama.backends.cuda._find", lambda pattern: None)
    with pytest.raises(pl.BackendError, match=f"the {name} backend needs .*{words}"):
        pl.backends.install(name)


@pytest.mark.parametrize(
    ("toolkit", "cards", "words"),
    [
        ("13.3", "RTX 4090, 570.124.06, 8.9", "driver is 570, and CUDA 13 needs 580"),
        ("13.3", "A100, 580.65, 8.0\nGTX 1080, 580.65, 6.1", "GTX 1080 has compute capability 6.1"),
        ("13.3", "Failed to initialize NVML", "driver does not work.*Failed to initialize NVML"),
        ("13.3", "RTX 5090, 580.65.06, 12.0", "the build began"),
        ("12.8", "GTX 1080, 570.124.06, 6.1", "the build began"),
    ],
)
def test_the_driver_and_cards_are_checked_first(kit, monkeypatch, tmp_path, toolkit, cards, words):
    for program, says in {"nvcc": f"tools, release {toolkit}", "nvidia-smi": cards}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\necho '{says}'")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDAARCHS", raising=False)
    monkeypatch.setattr("pyllama.backends.cuda._find", lambda pattern: None)
    kit.project.write_text('message(FATAL_ERROR "the build began")')
    with pytest.raises(pl.BackendError, match=words):
        pl.backends.install("cuda")


@pytest.mark.parametrize("folder", ["lib", "lib64"])
def test_the_extras_libraries_are_where_each_nvcc_looks(folder, monkeypatch, tmp_path):
    for name in ("bin/nvcc", "lib/libcudart.so.13", "lib/libcudadevrt.a"):
        (path := tmp_path / "nvidia" / "cu13" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.syspath_prepend(tmp_path)
    nvcc = cuda.definitions(tmp_path / "links")["CMAKE_CUDA_COMPILER"]

    found = {path.name for path in (nvcc.parent / ".." / folder).iterdir() if path.exists()}
    assert found == {"libcudart.so", "libcudart.so.13", "libcudadevrt.a"}


@pytest.mark.slow
def test_a_missing_compiler_is_named(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(pl.BackendError, match=r"no C\+\+ compiler \(package g\+\+"):
        pl.backends.install("rpc")


def obey_permissions():
    """Root gives up its right to ignore them. For anyone else the call fails, harmlessly."""
    capbset_drop, dac_override = 24, 1
    ctypes.CDLL(None).prctl(capbset_drop, dac_override, 0, 0, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's capabilities")
def test_with_a_read_only_home_only_installing_fails(plant, cache, tmp_path, monkeypatch):
    plant()
    (home := tmp_path / "home").mkdir()
    for folder in (home, cache, store.folder()):
        folder.chmod(0o555)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    script = """
        cache = os.environ.pop("PYLLAMA_CACHE")
        message = refusal(pl.BackendError, pl.backends.install, "rpc")
        assert f"cannot write to {Path.home()}" in message and "Permission denied" in message
        assert "PYLLAMA_CACHE" in message
        assert not pl.backends.remove("rpc")
        assert agrees_with_cpu(pl.Model(small))

        os.environ["PYLLAMA_CACHE"] = cache
        assert names(pl.Model(small).devices) == ["GPU0"]
        assert "cannot write" in refusal(pl.BackendError, pl.backends.remove, "vulkan")
    """
    run(script, preexec_fn=obey_permissions)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_build_survives_ctrl_c_a_kill_and_a_rival(cache):
    def start():
        return subprocess.Popen(
            [*PYLLAMA, "backend", "install", "rpc"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def start_and_await_a_step():
        log.unlink(missing_ok=True)
        build = start()
        wait_until(lambda: log.exists() and "] Building" in log.read_text(), 240)
        return build

    log = store.work_folder("rpc") / "log.txt"
    build = start_and_await_a_step()
    os.killpg(build.pid, signal.SIGINT)
    assert "rpc is not installed. Run this again" in build.communicate()[0]
    assert build.returncode == 130

    build = start_and_await_a_step()
    build.kill()
    build.communicate()
    assert state("rpc").state == "missing"

    builds = [start_and_await_a_step(), start()]
    first, second = (build.communicate()[0] for build in builds)
    assert [build.returncode for build in builds] == [0, 0]
    assert first == f"rpc  ready: {store.find('rpc')}\n"
    assert second == "Another process is building the rpc backend: waiting for it\n" + first
