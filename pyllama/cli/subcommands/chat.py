"""`pyllama chat`."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import click

from pyllama.cli import flags, models, replies
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords


@click.command()
@shared.source_option()
@replies.system_option
@flags.one("--load", "FILE", "Carry on a conversation that /save wrote.")
@flags.one("--mcp", "FILE", "Use the tools of the MCP servers in this JSON, as its mcpServers.")
@shared.json_option
@replies.verbose_option
@shared.generation_options
@replies.thinking_option
@shared.model_options
@shared.cache_options
@shared.llm_options
def chat(
    source: str | None,
    system: str | None,
    load: str | None,
    mcp: str | None,
    as_json: bool,
    verbose: bool,
    options: Keywords,
    settings: Keywords,
    llm_settings: Keywords,
) -> None:
    """Talk with a model. Type /help there for its commands.

    If stdin is not a terminal, each of its lines is one message or command, and an error ends the
    program. --json prints each reply as run does.

    With --mcp it asks before each call: y allows it, and a all of that tool's. With no terminal, the
    next line is the answer.
    """
    from pyllama.cli.chat_session import Session

    if system is not None and load is not None:
        raise click.UsageError("A saved conversation has its own system message: drop --system.")
    with (
        _tools_in(mcp) as tools,
        models.open_llm(source, parallel=1, **settings, **llm_settings) as llm,
    ):
        options |= {"tools": tools} if tools else {}
        session = Session(llm, system, options, as_json=as_json, verbose=verbose)
        if load is not None:
            session.load(load)
        if sys.stdin.isatty():
            from pyllama.cli.chat_prompt import converse

            converse(session)
        else:
            session.follow(sys.stdin.buffer)


def _tools_in(file: str | None) -> AbstractContextManager[Sequence[object]]:
    if file is None:
        return nullcontext([])
    try:
        from pyllama.cli.mcp_servers import started
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f'--mcp needs {error.name}: run pip install ".[mcp]" in a clone of pyllama'
        ) from None
    return started(file)
