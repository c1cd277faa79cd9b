"""What holds for every command: help, errors, signals and the terminal."""

import contextlib
import io
import shlex
import signal
import unicodedata
from pathlib import Path
from subprocess import PIPE, Popen, run

import click
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import TESTS, run_python

import pyllama as pl
from pyllama.cli import commands, keywords, replies

HOSTILE = "a\x1b]0;title\x07b\x9b31m\r\u202ec\u2066\x08\td\ne\u200d\u00e9"
HARMLESS = "a]0;titleb31mc\td\ne\u200d\u00e9"
ENDLESS = ["--complete", "--regex", "[a-z]{100000}", "--n-ctx", "60000", "Hi"]


def test_help_imports_nothing_slow():
    script = "import sys; from pyllama.cli import main; main(['--help']); print(*sys.modules)"
    slow = {"numpy", "prompt_toolkit", "asyncio", "tqdm", "fastapi", "filelock", "pyllama.core"}
    assert not slow & set(run_python(script).split())


def with_subcommands(command):
    yield command
    for inner in getattr(command, "commands", {}).values():
        yield from with_subcommands(inner)


def test_every_command_and_flag_has_help_for_the_manual():
    assert ":module: pyllama.cli\n" in (TESTS.parent / "docs/reference/commands.md").read_text(
        "utf-8"
    )
    for command in with_subcommands(commands):
        flags = [param for param in command.params if param.param_type_name == "option"]
        assert [each.name for each in (command, *flags) if each.hidden or not each.help] == []


def test_help_and_version(cli):
    assert cli("--version") == (0, f"pyllama {pl.__version__}\n", "")
    bare = cli()
    assert (bare.status, bare.out, bare.err) == (2, "", cli("-h").out)
    for name in commands.commands:
        assert cli(name, "--help").out.startswith(f"Usage: pyllama {name}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rum"], "No such command 'rum'"),
        (["run", "--thread", "1", "Hi"], "--threads"),
        (["run", "--tensor-split", "3;1", "Hi"], "such as 3,1"),
        (["run", "--cpu-experts", "some", "Hi"], "nor 'all'"),
        (["run", "--complete", "--system", "x", "Hi"], "not --complete"),
        (["run", "-i", "gone.txt"], "gone.txt"),
        (["run"], "the input is empty"),
        (["run", "--encoding", "base64"], "no text encoding named 'base64'"),
        (["run", "--image", "gone.png", "Hi"], "gone.png"),
        (["run", "-m", "./gone.gguf", "Hi"], "gone.gguf"),
        (["run", "-m", "./x.gguf", "--gpu-layers", "most", "Hi"], "--gpu-layers must be"),
        (["embed", "Hi"], "--model"),
        (["batch", "-o", "no/folder"], "no/folder"),
        (["quantize", "a.gguf", "b.gguf", "Q9"], "Q4_K_M"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, cause):
    assert cause in cli(*arguments).refusal


@pytest.mark.parametrize("arguments", [["inspect"], ["run", "-i"], ["run", "Hi"]])
def test_an_error_cannot_drive_the_terminal(cli, arguments):
    assert "a]0;titleb31mc d e" in cli(*arguments, f"./{HOSTILE}").refusal


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("seed must be 1", "--seed must be 1"),
        ("Lower n_ctx, or set cache_type='q8_0'.", "Lower --n-ctx, or set --cache-type 'q8_0'."),
        ("pass complete=True", "pass --complete"),
        ("pass projector=", "pass --projector"),
        ("the template has no system message", None),
        ("a/n_ctx or n_ctx.gguf or 'n_ctx' or n_ubatch", None),
    ],
)
def test_errors_name_flags(message, expected):
    assert keywords.as_flags(message, commands.commands["run"]) == (expected or message)


@pytest.mark.filterwarnings("always")
def test_a_warning_is_one_line(cli, tiny):
    outcome = cli("run", *tiny, "--threads", 500, "-n", 0, "Hi")
    assert outcome.status == 0
    assert outcome.err.startswith("pyllama: 500 threads were asked for")


def test_a_model_cannot_drive_the_terminal_and_json_is_exact(cli, tiny):
    assert cli("run", *tiny, "--choice", HOSTILE, "Hi") == (0, HARMLESS + "\n", "")
    outcome = cli("run", *tiny, "--choice", HOSTILE, "--json", "Hi")
    assert outcome.records[0]["text"] == HOSTILE
    assert outcome.out.isascii()
    assert outcome.out[:-1].isprintable()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@given(st.lists(st.text(HOSTILE)))
@example(list(map(chr, range(0x2100))))
def test_no_way_of_cutting_a_stream_lets_a_control_through(texts):
    overrides = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    kept = "".join(
        c
        for c in "".join(texts)
        if c in "\t\n"
        or (unicodedata.category(c) != "Cc" and unicodedata.bidirectional(c) not in overrides)
    )
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(Terminal()) as err,
    ):
        replies.show_stream(pl.Chunk("", text, [], [], None) for text in texts)
        replies.show_stream(pl.Chunk(text, "", [], [], None) for text in texts)
    assert out.getvalue() == f"\n{kept}\n"
    assert click.unstyle(err.getvalue()) == kept


def test_a_closed_pipe_is_quiet(pyllama_command, tiny):
    with Popen([*pyllama_command, "run", *tiny, *ENDLESS], stdout=PIPE, stderr=PIPE) as child:
        assert child.stdout.read(1)
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_ctrl_c_is_quiet(pyllama_command, tiny):
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Popen([*pyllama_command, "run", *tiny, *ENDLESS], stdout=PIPE, stderr=PIPE) as child:
        signal.signal(signal.SIGINT, before)
        assert child.stdout.read(1)
        child.send_signal(signal.SIGINT)
        assert (child.communicate()[1], child.returncode) == (b"", 130)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
def test_a_full_disk_is_one_line_and_a_closed_stdin_is_empty(pyllama_command, tiny):
    command = shlex.join([*pyllama_command, "tokenize", *tiny[:2]]) + " <&- >/dev/full"
    result = run(command, shell=True, stderr=PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "No space left" in result.stderr
