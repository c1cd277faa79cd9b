"""The chat as someone at a terminal has it: line editing, and mistakes that end nothing."""

from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from pyllama.cli import terminal
from pyllama.cli.chat_session import COMMANDS, Session
from pyllama.errors import Error


class _Commands(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        name, space, file = document.text_before_cursor.partition(" ")
        if space and name in COMMANDS and COMMANDS[name].takes_file:
            yield from PathCompleter(expanduser=True).get_completions(Document(file), event)
        elif name and not space:
            for known, command in COMMANDS.items():
                if known.startswith(name):
                    yield Completion(known, -len(name), display_meta=command.help)


def converse(session: Session) -> None:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        completer=_Commands(),
        complete_while_typing=False,
        key_bindings=keys,
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),  # stdout may be going to a file
    )
    session.ask = _ask
    terminal.aside("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands.")
    while not session.is_over:
        try:
            if (line := editor.prompt()).strip():
                _take(session, line)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _ask(question: str) -> str:
    try:
        return PromptSession[str](question, output=create_output(always_prefer_tty=True)).prompt()
    except EOFError:
        return ""


def _take(session: Session, line: str) -> None:
    try:
        session.take(line)
    except KeyboardInterrupt:
        terminal.aside("\nStopped. The model will not remember this exchange. /retry asks again.")
    except BrokenPipeError:
        raise
    except (Error, OSError) as error:
        terminal.complain(error)
    terminal.note()
