"""`pyllama run`."""

from typing import Any, BinaryIO

import click

import pyllama as pl
from pyllama.cli import flags, inputs, models, replies, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords


@click.command()
@click.argument("prompt", required=False)
@shared.source_option()
@inputs.file_options
@replies.complete_option
@replies.system_option
@flags.many("--image images", "FILE", "A picture.")
@flags.many("--audio sounds", "FILE", "A sound.")
@shared.json_option
@replies.verbose_option
@shared.generation_options
@replies.thinking_option
@replies.constraint_options
@shared.model_options
@shared.cache_options
@shared.llm_options
def run(
    prompt: str | None,
    source: str | None,
    files: tuple[BinaryIO, ...],
    encoding: str,
    complete: bool,
    system: str | None,
    images: tuple[str, ...],
    sounds: tuple[str, ...],
    as_json: bool,
    verbose: bool,
    options: Keywords,
    settings: Keywords,
    llm_settings: Keywords,
) -> None:
    """Stream the answer to a prompt.

    Each --input follows PROMPT, after a blank line. Without any, what is piped in does, so redirect a
    stdin that is not meant for it from /dev/null. An answer that misses its constraint exits with 1.

    --json prints text, finish_reason and usage (prompt_tokens and completion_tokens), and any
    reasoning, tool_calls and logprobs. Under a constraint, a whole and valid answer is also its value.
    """
    from pyllama.cli.reply_json import reply_json

    if complete:
        thinking = options.get("thinking")
        replies.refuse_with_complete(system=system, image=images, audio=sounds, thinking=thinking)
    text = inputs.one_text(prompt, files, encoding, "a prompt")
    if not files and prompt not in (None, "-"):
        text = inputs.with_the_pipe(text, encoding)
    if not text and prompt != "":
        raise click.UsageError("There is no prompt: the input is empty.")
    media = [*map(pl.Image, images), *map(pl.Audio, sounds)]
    messages: list[Any] = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": [*media, text] if media else text})

    with models.open_llm(source, parallel=1, **settings, **llm_settings) as llm:
        if complete:
            stream = llm.stream_complete(text, **options)
        else:
            stream = llm.stream_chat(messages, **options)
        if as_json:
            terminal.show_json(reply_json(stream.result()))
        else:
            replies.show_stream(stream)
        if verbose:
            replies.show_speed(stream.result())
        replies.warn_if_cut_off(stream.result(), options)
        _ = stream.result().value  # which raises if a constraint was not met
