"""`pyllama chat`."""

import sys

import click

from pyllama.cli import flags, models, replies
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords


@click.command()
@shared.source_option()
@replies.system_option
@flags.one("--load", "FILE", "Carry on a conversation that /save wrote.")
@shared.json_option
@shared.generation_options
@replies.thinking_option
@shared.model_options
@shared.cache_options
@shared.llm_options
def chat(
    source: str | None,
    system: str | None,
    load: str | None,
    as_json: bool,
    options: Keywords,
    settings: Keywords,
    llm_settings: Keywords,
) -> None:
    """Talk with a model. Type /help there for its commands.

    If stdin is not a terminal, each of its lines is one message or command, and an error ends the
    program. --json prints each reply as run does.
    """
    from pyllama.cli.chat_session import Session

    if system is not None and load is not None:
        raise click.UsageError("A saved conversation has its own system message: drop --system.")
    with models.open_llm(source, parallel=1, **settings, **llm_settings) as llm:
        session = Session(llm, system, options, as_json=as_json)
        if load is not None:
            session.load(load)
        if sys.stdin.isatty():
            from pyllama.cli.chat_prompt import converse

            converse(session)
        else:
            session.follow(sys.stdin.buffer)
