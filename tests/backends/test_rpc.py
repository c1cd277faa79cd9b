"""The real RPC plugin, with servers on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from plugin_tools import PYLLAMA, run, small
from tiny_models import KINDS, tiny_model

import pyllama as pl
from pyllama.backends import store

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", autouse=True)
def rpc_plugin(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYLLAMA_CACHE", str(request.config.cache.mkdir("rpc-plugin")))
        assert pl.backends.install("rpc").state == "ready"
        yield


@contextmanager
def serving(*flags):
    command = [*PYLLAMA, "rpc", "--port", "0", "--threads", "1", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            server.announcement = server.stdout.readline()
            assert server.announcement, server.stderr.read()
            server.endpoint = server.announcement.split()[-1]
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def two(rpc_plugin):
    with serving() as first, serving() as second:
        yield [first.endpoint, second.endpoint]


def command(*arguments):
    return subprocess.run([*PYLLAMA, *map(str, arguments)], capture_output=True, text=True)


def test_two_servers_agree_with_the_local_result(two):
    script = """
        for path in arguments[2:]:
            with pl.Model(path, rpc=arguments[:2], tensor_split=[1, 2]) as model:
                assert [device.description for device in model.devices] == arguments[:2]
                assert model.gpu_layers == model.n_layer + 1
                assert agrees_with_cpu(model), path
    """
    run(script, *two, *map(small, KINDS.values()))


def test_splits_experts_and_fitting(two):
    script = """
        from pyllama.core.model import placement

        *servers, experts = arguments

        def shares(path, **settings):
            return pl.inspect(path, n_ctx=64, rpc=servers, **settings).memory.by_device

        assert set(shares(small)) == {"CPU", "RPC0", "RPC1"}
        assert set(shares(small, tensor_split=[0, 1])) == {"CPU", "RPC1"}
        assert shares(experts, cpu_experts=True)["RPC0"] < shares(experts)["RPC0"]
        assert agrees_with_cpu(pl.Model(experts, rpc=servers, cpu_experts=True))
        assert agrees_with_cpu(pl.Model(small, rpc=servers, gpu_layers=2))
        assert names(pl.devices()) == names(pl.Model(small).devices) == ["CPU"]

        placement._GPU_MARGIN = 2**50
        model = pl.Model(small, rpc=servers)
        assert model.gpu_layers == 0 and agrees_with_cpu(model)
    """
    run(script, *two, small("gpt-oss"))


def test_the_command_line_splits_a_model(two):
    flags = ["-m", tiny_model("llama"), "--threads", 1, "--cache-type", "f32", "--n-ctx", 128]
    flags += ["--temperature", 0, "-n", 8, "--json", "Hello"]
    remote = ["--rpc", two[0], "--rpc", two[1], "--tensor-split"]
    local, split = (
        json.loads(command("run", *flags, *more).stdout) for more in ([], [*remote, "1,1"])
    )
    assert split == local
    assert local["usage"]["completion_tokens"] == 8
    assert (
        "--tensor-split has 3 shares, for 2 devices"
        in command("run", *flags, *remote, "1,1,1").stderr
    )


def test_models_share_a_server_which_is_free_once_they_close(two):
    script = """
        import subprocess
        from concurrent.futures import ThreadPoolExecutor

        def another_process():
            code = (
                "import sys, pyllama as pl, pyllama.core.native.rpc as rpc; rpc._ANSWER_SECONDS = %d;"
                "pl.Model(sys.argv[1], rpc=sys.argv[2:])" % (2 if models else 100)
            )
            return subprocess.run([sys.executable, "-c", code, small, *arguments], capture_output=True)

        spellings = [arguments[0], arguments[0].replace("127.0.0.1", "localhost")]
        models = [pl.Model(small, rpc=[name]) for name in spellings]
        with ThreadPoolExecutor() as pool:
            assert all(pool.map(agrees_with_cpu, models * 4))
        assert b"may be serving another client" in another_process().stderr

        def check():
            import gc
            assert "before the fork" in refusal(pl.BackendError, pl.Model, small, rpc=arguments)
            models.clear()
            gc.collect()

        in_fork(check)
        closed = [(model, model.close()) for model in models]
        models.clear()
        assert another_process().returncode == 0
    """
    run(script, two[0])


def test_what_is_not_a_server_raises(two):
    script = """
        import socket, threading
        from pyllama.core.native import rpc

        def refused(listener):
            address = "%s:%d" % listener.getsockname()
            message = refusal(pl.BackendError, pl.Model, small, rpc=[*arguments, address])
            assert message.startswith(address)
            return message

        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            assert "cannot be reached" in refused(closed)
        with socket.create_server(("127.0.0.1", 0)) as web:
            def answer():
                with web.accept()[0] as client:
                    client.sendall(b"HTTP/1.1 400 Bad Request\\r\\n\\r\\n")
            threading.Thread(target=answer).start()
            assert "not an RPC server" in refused(web)
        model = pl.Model(small, rpc=arguments)
        rpc._ANSWER_SECONDS = 1
        with socket.create_server(("127.0.0.1", 0)) as silent:
            assert "does not answer" in refused(silent)
        assert agrees_with_cpu(model)
    """
    run(script, two[0])


def test_it_listens_on_loopback_alone_once_it_says_so():
    with serving() as server:
        host, port = server.endpoint.split(":")
        socket.create_connection((host, port)).close()
        assert server.announcement == f"Serving CPU on 127.0.0.1:{port}\n"
        sockets = psutil.net_connections("inet")
        listening = [s.laddr for s in sockets if s.pid == server.pid and s.status == "LISTEN"]
        assert listening == [("127.0.0.1", int(port))]

        taken = command("rpc", "--port", port)
        assert (taken.returncode, taken.stdout) == (1, "")
        assert f"cannot listen on {server.endpoint}" in taken.stderr
        server.send_signal(signal.SIGINT)
        assert (server.wait(60), server.stderr.read()) == (-signal.SIGINT, "")


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--threads", 0], "--threads must"), (["--device", "GPU9"], "no device 'GPU9'")],
)
def test_bad_flags_are_refused(flags, words):
    result = command("rpc", "--port", 0, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert words in result.stderr


def test_a_server_that_stops_between_models_raises_and_can_return():
    script = """
        import signal, subprocess

        pl.Model(small, rpc=arguments[:1]).close()
        os.kill(int(arguments[1]), signal.SIGKILL)
        assert "cannot be reached" in refusal(pl.BackendError, pl.Model, small, rpc=arguments[:1])
        again = [sys.executable, "-m", "pyllama", "rpc", "--port", arguments[0].split(":")[1]]
        with subprocess.Popen([*again, "--threads", "1"], stdout=subprocess.PIPE) as server:
            try:
                server.stdout.readline()
                with pl.Model(small, rpc=arguments[:1]) as model:
                    assert agrees_with_cpu(model)
            finally:
                server.kill()
    """
    with serving() as server:
        run(script, server.endpoint, server.pid)


def test_a_server_that_returns_with_fewer_devices_raises(stand_in, tmp_path, monkeypatch):
    script = """
        import signal, subprocess

        with pl.Model(small, rpc=arguments[:1], devices=[]) as model:
            assert names(model.devices) == ["RPC0", "RPC1"] and agrees_with_cpu(model)
        os.kill(int(arguments[1]), signal.SIGKILL)
        again = [sys.executable, "-m", "pyllama", "rpc", "--port", arguments[0].split(":")[1]]
        with subprocess.Popen([*again, "--device", "GPU1"], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline().startswith(b"Serving GPU1 on")
                assert "other devices" in refusal(pl.BackendError, pl.Model, small, rpc=arguments[:1])
            finally:
                server.kill()
    """
    shutil.copytree(os.environ["PYLLAMA_CACHE"], tmp_path / "cache")
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GGML_STAND_IN", "gg")
    store.publish("vulkan", Path(shutil.copy(stand_in, tmp_path)))
    with serving() as server:
        assert server.announcement.startswith("Serving GPU0, GPU1 on")
        run(script, server.endpoint, server.pid)


def test_a_server_lost_under_a_model_aborts_the_client_as_the_manual_warns():
    script = """
        import signal

        def use():
            model = pl.Model(small, rpc=arguments[:1])
            os.kill(int(arguments[1]), signal.SIGKILL)
            logits(model)

        if not (pid := os.fork()):
            import resource
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(1, 2)
            use()
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGABRT
    """
    with serving() as server:
        run(script, server.endpoint, server.pid)
