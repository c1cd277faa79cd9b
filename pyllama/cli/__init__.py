"""The `pyllama` command.

Every command's module is imported for `--help`, so each imports what is slow only when it runs.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import click

import pyllama as pl
from pyllama.cli import keywords, terminal
from pyllama.cli.subcommands import (
    backends,
    batch,
    bench,
    chat,
    encoders,
    files,
    inspect,
    run,
    serve,
    speak,
    tokenize,
)
from pyllama.errors import Error

_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # by use, not by alphabet

    def invoke(self, ctx: click.Context) -> Any:
        """At Ctrl-C or a closed pipe, click itself would print, or report a failure."""
        try:
            return super().invoke(ctx)
        except Error as error:
            command = self.commands[str(ctx.invoked_subcommand)]
            raise click.ClickException(keywords.as_flags(str(error), command)) from None
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:  # the reader has had enough
            terminal.drop_unwritable_output()
            ctx.exit()


@click.group(
    cls=_Commands,
    commands=[
        run.run,
        chat.chat,
        batch.batch,
        encoders.embed,
        encoders.rerank,
        encoders.classify,
        speak.speak,
        tokenize.tokenize,
        inspect.inspect,
        files.pull,
        files.list_,
        files.remove,
        files.convert,
        files.quantize,
        bench.bench,
        serve.serve,
        backends.backend,
        backends.doctor,
        backends.rpc,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(pl.__version__, message="%(prog)s %(version)s")
def commands() -> None:
    """Run language models locally.

    The exit status is 0 on success or a closed pipe, 1 on an error, 2 on a wrong flag or argument, and
    130 on Ctrl-C. Without -m, run, chat, batch, tokenize, bench and serve use the model that the
    environment's PYLLAMA_MODEL names, or else a tiny one.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status. A command fails by raising `Error` or `click.ClickException`."""
    terminal.replace_closed_streams()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: terminal.complain(message)
        try:
            status = commands.main(
                arguments, "pyllama", standalone_mode=False, windows_expand_args=False
            )
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return error.exit_code
        except click.ClickException as error:
            terminal.complain(error.format_message())
            return error.exit_code
        except click.Abort:
            return _INTERRUPTED
        except OSError as error:
            terminal.drop_unwritable_output()
            terminal.complain(error)
            return 1
    return status or 0
