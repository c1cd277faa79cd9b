"""`chat`, through a pipe and in a terminal."""

import os
import signal
from pathlib import Path

import PIL.Image
import pytest
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.cli.chat_session import Session

GREEDY = ["--temperature", 0, "-n", 4, "--cache-type", "f32"]


def saved(model, path):
    with pl.LLM(model, n_ctx=16, threads=1) as llm:
        return [(m["role"], m["content"]) for m in llm.load_conversation(path).messages]


def test_a_loaded_conversation_carries_on_as_it_would_have(cli, tiny, model):
    script = "One\r\n\n/save 'my talk'\n/usr/bin is what?\n/clear\n/usr/bin is what?\n/exit\nUnread"
    first, second, alone = cli(
        "chat", *tiny, *GREEDY, "--json", "--system", "Be brief.", stdin=script
    ).records
    assert saved(model, "my talk") == [
        ("system", "Be brief."),
        ("user", "One"),
        ("assistant", first["text"]),
    ]
    loaded = cli("chat", *tiny, *GREEDY, "--json", "--load", "my talk", stdin="/usr/bin is what?")
    assert loaded.records == [second] != [alone]


def test_save_replaces_another_file_only_if_told_to(cli, tiny, model):
    Path("notes").write_text("mine")
    assert "/save!" in cli("chat", *tiny, stdin="/save notes").refusal
    assert Path("notes").read_text() == "mine"
    assert cli("chat", *tiny, *GREEDY, stdin="/save! notes\nHi\n/SAVE notes").status == 0
    assert len(saved(model, "notes")) == 2


@pytest.mark.skipif(os.name == "nt", reason="a backslash parts folders there")
def test_a_file_may_be_spelled_as_a_macs_terminal_drops_it(cli, tiny):
    assert cli("chat", *tiny, stdin=r"/save my\ talk\ \(2\)\d ").status == 0
    assert list(Path().iterdir()) == [Path(r"my talk (2)\d")]


def test_retry_undo_system_and_bye(cli, tiny, model):
    script = (
        "One\nTwo\n/retry\n/save a\n/undo\n/System 'Tis brief.\r\n/system\n/save b\n/bye\nUnread"
    )
    outcome = cli("chat", *tiny, "-n", 4, "--temperature", 5, "--json", stdin=script)
    one, _, again = (("assistant", record["text"]) for record in outcome.records)
    assert saved(model, "a") == [("user", "One"), one, ("user", "Two"), again]
    assert saved(model, "b") == [("system", "'Tis brief."), ("user", "One"), one]
    assert "user: Two\n" in outcome.err and "\n'Tis brief.\n" in outcome.err


def test_a_system_message_outlives_clear_until_it_is_removed(cli, tiny, model):
    script = '/system New.\n/clear\n/save a\n/system ""\n/system\n/save b'
    assert "no system message" in cli("chat", *tiny, "--system", "Old.", stdin=script).err
    assert (saved(model, "a"), saved(model, "b")) == ([("system", "New.")], [])


@pytest.mark.parametrize(
    ("commands", "asked"),
    [
        ("/retry", ["One", "Two"]),
        ("/undo", ["One"]),
        ("/undo /undo", []),
        ("/retry /undo", ["One"]),
    ],
)
def test_retry_and_undo_mean_the_message_whose_reply_was_stopped(
    llm, tmp_path, monkeypatch, commands, asked
):
    def interrupt(chunks):
        next(chunks)
        raise KeyboardInterrupt

    session = Session(llm, None, {"max_tokens": 4, "ignore_eos": True}, as_json=False)
    session.take("One")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pyllama.cli.replies.show_stream", interrupt)
        session.take("Two")
    for line in [*commands.split(), f"/save {tmp_path / 'talk'}"]:
        session.take(line)
    assert [m["content"] for m in llm.load_conversation(tmp_path / "talk").messages[::2]] == asked


@pytest.mark.parametrize(
    ("typed", "kept"),
    [('"Rhyme."', "Rhyme."), ('"""\nSay "a".\n"""', 'Say "a".'), ('"a" or "b"', '"a" or "b"')],
)
def test_quotes_around_a_system_message_are_no_part_of_it(llm, capsys, typed, kept):
    session = Session(llm, None, {}, as_json=False)
    session.take(f"/system {typed}")
    session.take("/system")
    assert capsys.readouterr().err.endswith(f"set.\n{kept}\n")


def test_a_pasted_system_message_may_have_lines(llm, capsys):
    session = Session(llm, None, {}, as_json=False)
    session.take("/system Be brief.\nRhyme.\n")
    session.take("/system ")
    assert capsys.readouterr().err.endswith("set.\nBe brief.\nRhyme.\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [("/retry", "no message to retry"), ("/undo", "no message to undo"), ("/undo 2", "as: /undo")],
)
def test_commands_that_cannot_be_followed(cli, tiny, line, message):
    assert message in cli("chat", *tiny, stdin=line).refusal


def test_a_long_chat_drops_its_oldest_turns_and_says_so(cli, tiny):
    outcome = cli("chat", *tiny, *GREEDY, "--n-ctx", 48, "--json", stdin="Go on\n" * 4)
    assert len(outcome.records) == 4
    assert "no longer sees the oldest" in outcome.err


def test_an_image_goes_with_the_next_message_only(cli, tiny, model):
    PIL.Image.new("RGB", (32, 32), "red").save("red.png")
    script = "/image red.png\nOne\n/save talk\n/load talk\nTwo\n/save talk"
    outcome = cli("chat", *tiny, *GREEDY, "--projector", tiny_projector("vision"), stdin=script)
    assert "user: <Image 32x32> One\n" in outcome.err
    first, second = (content for _, content in saved(model, "talk")[::2])
    assert (first[0], second) == (pl.Image("red.png"), "Two")


@pytest.mark.skipif(os.name == "nt", reason="it needs a pseudo-terminal")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_in_a_terminal(pyllama_command, tiny, model, tmp_path):
    import pexpect

    # Greedy, this model never reaches an end token.
    flags = ["--n-ctx", "60000", "--temperature", "0"]
    child = pexpect.spawn(
        pyllama_command[0],
        [*pyllama_command[1:], "chat", *tiny, *flags],
        cwd=tmp_path,
        env={**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        encoding="utf-8",
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    starts_editing, stops_editing = "\x1b[?2004h", "\x1b[?2004l"  # bracketed paste

    def type_in(keys):
        child.expect_exact(starts_editing)
        child.send(keys)

    with child:
        type_in("Tell me a story\r")
        child.expect_exact(stops_editing)
        child.expect("[a-z]{3}")
        child.sendintr()
        child.expect_exact("Stopped.")
        type_in("half typed\x03")
        type_in("/nonsense\r")
        child.expect_exact("no command /nonsense")
        type_in("save talk\x01/\r")  # Ctrl-A goes to the start
        child.expect_exact("Saved 0 messages")
        type_in("/load talk\r")
        child.expect_exact("Loaded 0 messages")
        type_in("\x04")
        child.expect(pexpect.EOF)
        assert child.wait() == 0
    assert saved(model, tmp_path / "talk") == []
