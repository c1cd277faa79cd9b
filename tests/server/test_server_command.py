import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest
from encoders.tiny_heads import bert_file, bert_head_file
from serving import BRIEF, CHAT, HELLO, Running, chat_file, error_of
from support import wait_until
from tiny_lora import tiny_lora
from tiny_speakers import tiny_speaker

import pyllama as pl
from pyllama import cli
from pyllama.cli.subcommands.serve import _name
from pyllama.server import listening


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_it_serves_on_loopback_and_sigterm_lets_a_request_finish(llm):
    files = [chat_file(), bert_file(), bert_head_file()[0], tiny_speaker("tiny-voca")]
    flags = ["-m", files[0], "--embedding", files[1], "--reranker", files[2], "--port", "0"]
    flags += ["--lora", f"{tiny_lora()}:2", "--speaker", files[3]]
    with (
        subprocess.Popen(
            [sys.executable, "-m", "pyllama", "serve", *flags, "--threads", "1", "--parallel", "1"],
            env={**os.environ, "PYLLAMA_API_KEY": "secret"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.kill)
        line = process.stderr.readline()
        assert line.startswith("Serving on http://127.0.0.1:"), line
        server = Running(line.split()[-1], int(line.rpartition(":")[2]))
        stack.callback(server.http.close)
        error_of(server.post(CHAT, **BRIEF), 401)
        server.http.headers["authorization"] = "Bearer secret"
        models = server.http.get("/v1/models").json()["data"]
        assert [model["id"] for model in models] == [file.stem for file in files]
        assert server.post("/v1/embeddings", input="salt").status_code == 200
        assert pl.Audio(server.post("/v1/audio/speech", input="Salt.").content).samples.any()

        greedy = {"temperature": 0, "max_tokens": 6}
        [choice] = server.post("/v1/completions", prompt="Hi", **greedy).json()["choices"]
        with pl.LLM(llm.model, n_ctx=64, threads=1, adapters={tiny_lora(): 2}) as tuned:
            assert choice["text"] == tuned.complete("Hi", **greedy).text
        assert choice["text"] != llm.complete("Hi", **greedy).text

        body = {"messages": HELLO, "max_tokens": 300, "ignore_eos": True, "stream": True, "n": 2}
        with server.http.stream("POST", CHAT, json=body) as response:
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(server.port))
            events = response.read()
        assert events.count(b'"finish_reason":"length"') == 2
        assert events.endswith(b"data: [DONE]\n\n")
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)


def complaint(capsys, *flags):
    assert cli.main(["serve", *map(str, flags)]) != 0
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


def test_a_users_error_is_one_line_and_comes_before_loading(capsys, monkeypatch, tmp_path):
    missing = ["-m", tmp_path / "none.gguf", "--port", 0]
    assert "none.gguf" in complaint(capsys, *missing)
    assert "https://" in complaint(capsys, *missing, "--allow-origin", "app.example")
    assert "--parallel needs" in complaint(capsys, "--embedding", *missing[1:], "--parallel", 2)
    assert "--lora needs" in complaint(capsys, "--embedding", *missing[1:], "--lora", "a")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in complaint(capsys, *missing, "--port", taken.getsockname()[1])
    monkeypatch.setenv("PYLLAMA_API_KEY", "")
    assert "not empty" in complaint(capsys, *missing)


def test_without_the_extra_it_says_what_to_install(capsys, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("pyllama.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert 'pip install ".[server]"' in complaint(capsys)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("org/repo:Q4_0", "org/repo:Q4_0"),
        ("/home/ann/tiny.gguf", "tiny"),
        ("./a/checkpoint/", "checkpoint"),
    ],
)
def test_a_models_name_holds_no_folder(source, name):
    assert _name(source) == name


def test_the_listener_names_its_protocol_so_that_tokens_are_not_delayed():
    with listening.listen("127.0.0.1", 0) as listener:
        assert listener.proto == socket.IPPROTO_TCP
