"""Ctrl-C, code pages, closed pipes and programs with no console."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from subprocess import PIPE

import httpx
import pytest
from support import run_python
from tiny_models import tiny_model

COMMAND = [sys.executable, "-m", "pyllama"]
TEXT = "Zoë Дмитрий 模型"
# It goes to every process of the console, so each child that uses it gets a console of its own.
CTRL_C = """
    import ctypes, os, signal, sys, threading, time
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # a parent may have turned it off
    press_ctrl_c = lambda: os.kill(0, signal.CTRL_C_EVENT)
"""


def in_its_own_console(script, *arguments):
    return run_python(script, *arguments, creationflags=subprocess.CREATE_NO_WINDOW)


@pytest.mark.parametrize("call", ["complete('Hi',", "complete_many(['Hi', 'Ho'],"])
def test_ctrl_c_ends_a_wait_for_a_reply(call):
    script = f"""{CTRL_C}
    import pyllama as pl
    interrupted, outcomes = threading.Event(), []

    def hold(logits, history):
        if not outcomes:
            time.sleep(1)  # for the caller to begin its wait
            press_ctrl_c()
            outcomes.append(interrupted.wait(20))

    with pl.LLM(sys.argv[1], n_ctx=64, threads=1) as llm:
        try:
            llm.{call} max_tokens=2, sampler=hold)
        except KeyboardInterrupt:
            interrupted.set()
        print(len(llm.complete("Hi", max_tokens=2, ignore_eos=True).tokens), outcomes)
    """

    assert in_its_own_console(script, tiny_model("llama")) == "2 [True]\n"


def test_the_server_answers_and_stops_at_ctrl_c():
    script = f"""{CTRL_C}
    from pyllama.cli import main
    stop = sys.argv.pop()

    def await_the_word():
        while not os.path.exists(stop):
            time.sleep(0.05)
        press_ctrl_c()

    threading.Thread(target=await_the_word, daemon=True).start()
    sys.exit(main(sys.argv[1:]))
    """
    stop = tiny_model("llama").with_name("stop")
    flags = ["serve", "-m", tiny_model("llama"), "--port", "0", "--n-ctx", "64", stop]
    command = [sys.executable, "-c", textwrap.dedent(script), *flags]
    with subprocess.Popen(
        command, stderr=PIPE, text=True, creationflags=subprocess.CREATE_NO_WINDOW
    ) as server:
        try:
            url = server.stderr.readline().split()[-1]
            body = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
            reply = httpx.post(f"{url}/v1/completions", json=body, timeout=60, trust_env=False)
        finally:
            stop.touch()
        assert reply.json()["usage"]["completion_tokens"] == 3
        assert (server.communicate(timeout=60)[1], server.returncode) == ("", 130)


@pytest.mark.parametrize(
    ("chosen", "expected"), [("", TEXT.encode()), ("cp437", TEXT.encode("cp437", "replace"))]
)
def test_a_pipe_gets_every_letter_unless_a_code_page_is_asked_for(chosen, expected, model):
    ids = " ".join(map(str, model.vocab.encode(TEXT, add_special=False)))
    output = subprocess.check_output(
        [*COMMAND, "tokenize", "-m", model.path, "--decode", ids],
        env=os.environ | {"PYTHONIOENCODING": chosen, "PYTHONUTF8": "0"},
    )

    assert output.strip() == expected


def test_a_console_with_an_old_code_page_shows_every_letter(model):
    script = """
        import ctypes, msvcrt, sys
        from pyllama.cli import main
        kernel32, pipe = ctypes.windll.kernel32, sys.stdout
        assert kernel32.SetConsoleOutputCP(437)
        sys.stdout = open("CONOUT$", "w", encoding="utf-8")
        status = main(sys.argv[1:])
        screen = ctypes.c_void_p(msvcrt.get_osfhandle(sys.stdout.fileno()))
        line, count = ctypes.create_unicode_buffer(40), ctypes.c_ulong()
        assert kernel32.ReadConsoleOutputCharacterW(screen, line, 39, 0, ctypes.byref(count))
        print(status, ascii(line.value.strip()), file=pipe, flush=True)
    """
    ids = " ".join(map(str, model.vocab.encode("Дмитрий", add_special=False)))
    flags = ["tokenize", "-m", model.path, "--decode", ids]

    assert in_its_own_console(script, *flags) == f"0 {'Дмитрий'!a}\n"


def test_a_reader_that_leaves_is_no_error(model):
    command = [*COMMAND, "tokenize", "-m", model.path, "--pieces", "word " * 3000]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE) as child:
        child.stdout.readline()
        child.stdout.close()

        assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_a_windowed_program_needs_no_streams(tmp_path):
    script = """
        import pathlib, sys, traceback
        model, folder = sys.argv[1], pathlib.Path(sys.argv[2])
        try:
            assert (sys.stdin, sys.stdout, sys.stderr) == (None, None, None)
            import pyllama as pl
            from pyllama.cli import main
            small = pl.quantize(model, folder / "small.gguf", "Q8_0", progress=True)
            with pl.LLM(small, n_ctx=64, progress=True) as llm:
                count = len(llm.complete("Hi", max_tokens=2, ignore_eos=True).tokens)
            outcome = count, main(["run", "-m", model, "--n-ctx", "64", "-n", "2", "Hi"])
        except BaseException:
            outcome = traceback.format_exc()
        (folder / "outcome").write_text(str(outcome))
    """
    windowed = Path(sys.executable).with_name("pythonw.exe")
    command = [windowed, "-c", textwrap.dedent(script), tiny_model("llama"), tmp_path]
    subprocess.run(command, check=True, timeout=120, creationflags=subprocess.DETACHED_PROCESS)

    assert (tmp_path / "outcome").read_text() == "(2, 0)"
