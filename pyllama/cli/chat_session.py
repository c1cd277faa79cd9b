"""What the lines of a chat mean: messages, and commands that start with a slash."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import pyllama as pl
from pyllama._base import checks
from pyllama.cli import replies, terminal, text_files
from pyllama.cli.options import Keywords
from pyllama.cli.reply_json import reply_json
from pyllama.cli.versions import Version
from pyllama.errors import InvalidArgumentError

# A path or a comment at the start of a message is no command.
_COMMAND = re.compile(r"(/[A-Za-z]+!?)(?:[ \t]+(.*?))?\s*")
_SYSTEM = re.compile(r"(/system)\s+(\S.*)", re.IGNORECASE | re.DOTALL)  # it may have lines
_QUOTED = re.compile(r"""("{3}|"|')((?:(?!\1).)*)\1""", re.DOTALL)

Said = str | list[object]


class Session:
    _attached: list[pl.Image | pl.Audio]
    _versions: set[Version]
    """The files that this conversation was loaded from or saved as, which /save may replace."""
    _unanswered: Said | None
    """The last message, if its reply was stopped or failed. It is in no history."""

    def __init__(
        self,
        llm: pl.LLM,
        system: str | None,
        options: Keywords,
        *,
        as_json: bool,
        verbose: bool = False,
    ) -> None:
        self.is_over = False
        self._llm, self._system, self._options = llm, system, options
        self._as_json, self._is_verbose = as_json, verbose
        self.ask: Callable[[str], str] = lambda question: ""
        """Gives the user's answer."""
        self._trusted: set[str] = set()
        self._start_anew()

    def follow(self, script: BinaryIO) -> None:
        lines = (line.text for line in text_files.lines(script, "utf-8"))

        def ask(question: str) -> str:
            terminal.note(question)
            return next(lines, "")

        self.ask = ask
        for line in lines:
            self.take(line)
            if self.is_over:
                return

    def take(self, line: str) -> None:
        if not (match := _SYSTEM.fullmatch(line) or _COMMAND.fullmatch(line)):
            self._say(line)
            return
        name, given = match[1].lower(), (match[2] or "").rstrip()
        if (command := COMMANDS.get(name)) is None:
            raise InvalidArgumentError(f"there is no command {name}: see /help")
        if (given and not command.argument) or (command.takes_file and not given):
            raise InvalidArgumentError(f"write it as: {command.usage(name)}")
        command.act(self, *([_unquoted(given) if command.takes_file else given] if given else []))

    def load(self, file: str) -> None:
        version = Version.of(path := checks.path("the file", file))
        self._talk = self._llm.load_conversation(
            path, overflow="drop_oldest", approve=self._approve, **self._options
        )
        self._versions, self._attached = {version} if version else set(), []
        self._unanswered = None
        messages = self._talk.messages
        terminal.aside(f"Loaded {len(messages)} messages from {file}.")
        for message in messages[-2:]:
            terminal.aside(_excerpt(message))

    def _say(self, text: str) -> None:
        attached, self._attached = self._attached, []  # one that is refused must not stay for good
        self._send([*attached, text] if attached else text)

    def _send(self, said: Said) -> None:
        self._unanswered = said
        self._show(self._talk.stream(said))

    def retry(self) -> None:
        if self._unanswered is not None:
            self._send(self._unanswered)
        else:
            self._require_a_turn("retry")
            self._show(self._talk.stream(redo=-1))

    def undo(self) -> None:
        if self._unanswered is not None:
            self._unanswered = None
            terminal.aside("Took back your last message, which had no reply.")
        else:
            self._require_a_turn("undo")
            terminal.aside(f"Took back this and its reply: {_excerpt(self._talk.undo()[0])}")

    def _require_a_turn(self, verb: str) -> None:
        if not any(message["role"] == "user" for message in self._talk.messages):
            raise InvalidArgumentError(f"there is no message to {verb}")

    def system(self, text: str | None = None) -> None:
        if text is None:
            terminal.note(self._talk.system or "There is no system message.")
            return
        quoted = _QUOTED.fullmatch(text)
        self._talk.system = self._system = (quoted[2].strip() if quoted else text) or None
        terminal.aside(f"The system message is {'set' if self._system else 'removed'}.")

    def _show(self, turn: pl.Turn[Any]) -> None:
        before = self._talk.dropped
        with turn:
            if self._as_json:
                terminal.show_json(reply_json(turn.result()))
            else:
                replies.show_stream(turn)
            if self._is_verbose:
                replies.show_speed(turn.result())
            replies.warn_if_cut_off(turn.result(), self._options)
        self._unanswered = None
        if (dropped := self._talk.dropped) > before:
            terminal.aside(
                f"To fit --n-ctx, the model no longer sees the oldest {dropped} messages."
            )

    def _approve(self, call: pl.ToolCall) -> bool:
        """All of it is shown, in ASCII, so that nothing in it can hide the rest."""
        terminal.note(f"{call.name} {json.dumps(call.arguments)}")
        if call.name in self._trusted:
            return True
        answer = self.ask("Run it? [y]es, [n]o or [a]lways: ").strip().lower()
        self._trusted |= {call.name} if answer in ("a", "always") else set()
        return answer in ("y", "yes", "a", "always")

    def save(self, file: str) -> None:
        if (found := Version.of(checks.path("the file", file))) and found not in self._versions:
            is_known = found.path in {version.path for version in self._versions}
            state = "has been changed by another program" if is_known else "exists"
            raise InvalidArgumentError(f"{file} {state}: /save! replaces it")
        self.replace(file)

    def replace(self, file: str) -> None:
        self._talk.save(path := checks.path("the file", file))
        self._versions |= {version} if (version := Version.of(path)) else set()
        terminal.aside(f"Saved {len(self._talk.messages)} messages to {file}.")

    def attach_image(self, file: str) -> None:
        self._attach(pl.Image(file))

    def attach_audio(self, file: str) -> None:
        self._attach(pl.Audio(file))

    def _attach(self, media: pl.Image | pl.Audio) -> None:
        self._attached.append(media)
        terminal.aside("It goes with your next message.")

    def clear(self) -> None:
        self._start_anew()
        terminal.aside("This is a new conversation.")

    def _start_anew(self) -> None:
        self._talk = self._llm.conversation(
            self._system, overflow="drop_oldest", approve=self._approve, **self._options
        )
        self._versions, self._attached, self._unanswered = set(), [], None

    def help(self) -> None:
        for name, command in COMMANDS.items():
            terminal.note(f"{command.usage(name):<16}{command.help}")
        terminal.note("Alt-Enter       Start a new line.\nCtrl-C          Stop the reply.")

    def exit(self) -> None:
        self.is_over = True


class Command(NamedTuple):
    act: Callable[..., None]
    argument: str
    help: str

    @property
    def takes_file(self) -> bool:
        return self.argument == "FILE"

    def usage(self, name: str) -> str:
        return f"{name} {self.argument}".rstrip()


COMMANDS = {
    "/system": Command(Session.system, "[TEXT]", 'Show or set the system message. "" removes it.'),
    "/retry": Command(Session.retry, "", "Answer your last message again."),
    "/undo": Command(Session.undo, "", "Take back your last message and its reply."),
    "/save": Command(Session.save, "FILE", "Save the conversation."),
    "/save!": Command(Session.replace, "FILE", "Save it over another file."),
    "/load": Command(Session.load, "FILE", "Carry on a saved one."),
    "/clear": Command(Session.clear, "", "Start a new one."),
    "/image": Command(Session.attach_image, "FILE", "Attach a picture to the next message."),
    "/audio": Command(Session.attach_audio, "FILE", "Attach a sound."),
    "/help": Command(Session.help, "", "Show this list."),
    "/exit": Command(Session.exit, "", "Leave, as Ctrl-D does."),
    "/quit": Command(Session.exit, "", "The same."),
    "/bye": Command(Session.exit, "", "The same."),
}


def _unquoted(file: str) -> str:
    """A terminal puts quotes around a file that is dropped on it, or on a Mac backslashes in it."""
    if len(file) > 2 and file[0] == file[-1] and file[0] in "'\"":
        return file[1:-1]
    return file if os.name == "nt" else re.sub(r"\\(\W)", r"\1", file)


def _excerpt(message: dict[str, Any]) -> str:
    content = message["content"] or ""
    parts = content if isinstance(content, list) else [content]
    text = " ".join(part["text"] if isinstance(part, dict) else str(part) for part in parts)
    return textwrap.shorten(f"{message['role']}: {text}", 200)
