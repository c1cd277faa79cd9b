"""What the lines of a chat mean: messages, and commands that start with a slash."""

from __future__ import annotations

import json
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


class Session:
    _attached: list[pl.Image | pl.Audio]
    _versions: set[Version]
    """The files that this conversation was loaded from or saved as, which /save may replace."""

    def __init__(
        self, llm: pl.LLM, system: str | None, options: Keywords, *, as_json: bool
    ) -> None:
        self.is_over = False
        self.is_verbose = False
        self._llm, self._system, self._options, self._as_json = llm, system, options, as_json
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
        if not (match := _COMMAND.fullmatch(line)):
            self._say(line)
            return
        name, file = match[1].lower(), match[2] or None
        if (command := COMMANDS.get(name)) is None:
            raise InvalidArgumentError(f"there is no command {name}: see /help")
        if command.takes_file != (file is not None):
            raise InvalidArgumentError(f"write it as: {command.usage(name)}")
        command.act(self, *([] if file is None else [_unquoted(file)]))

    def load(self, file: str) -> None:
        version = Version.of(path := checks.path("the file", file))
        self._talk = self._llm.load_conversation(
            path, overflow="drop_oldest", approve=self._approve, **self._options
        )
        self._versions, self._attached = {version} if version else set(), []
        messages = self._talk.messages
        terminal.aside(f"Loaded {len(messages)} messages from {file}.")
        for message in messages[-2:]:
            terminal.aside(_excerpt(message))

    def _say(self, text: str) -> None:
        before = self._talk.dropped
        attached, self._attached = self._attached, []  # one that is refused must not stay for good
        with self._talk.stream([*attached, text] if attached else text) as turn:
            if self._as_json:
                terminal.show_json(reply_json(turn.result()))
            else:
                replies.show_stream(turn)
            if self.is_verbose:
                replies.show_speed(turn.result())
            replies.warn_if_cut_off(turn.result(), self._options)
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
        self._versions, self._attached = set(), []

    def help(self) -> None:
        for name, command in COMMANDS.items():
            terminal.note(f"{command.usage(name):<13}{command.help}")
        terminal.note("Alt-Enter    Start a new line.\nCtrl-C       Stop the reply.")

    def exit(self) -> None:
        self.is_over = True


class Command(NamedTuple):
    act: Callable[..., None]
    takes_file: bool
    help: str

    def usage(self, name: str) -> str:
        return f"{name} FILE" if self.takes_file else name


COMMANDS = {
    "/save": Command(Session.save, True, "Save the conversation."),
    "/save!": Command(Session.replace, True, "Save it over another file."),
    "/load": Command(Session.load, True, "Carry on a saved one."),
    "/clear": Command(Session.clear, False, "Start a new one."),
    "/image": Command(Session.attach_image, True, "Attach a picture to the next message."),
    "/audio": Command(Session.attach_audio, True, "Attach a sound."),
    "/help": Command(Session.help, False, "Show this list."),
    "/exit": Command(Session.exit, False, "Leave, as Ctrl-D does."),
    "/quit": Command(Session.exit, False, "The same."),
}


def _unquoted(file: str) -> str:
    """A terminal puts quotes around a file that is dropped on it."""
    return file[1:-1] if len(file) > 2 and file[0] == file[-1] and file[0] in "'\"" else file


def _excerpt(message: dict[str, Any]) -> str:
    content = message["content"] or ""
    parts = content if isinstance(content, list) else [content]
    text = " ".join(part["text"] if isinstance(part, dict) else str(part) for part in parts)
    return textwrap.shorten(f"{message['role']}: {text}", 200)
