"""`pyllama run`."""

import click

from pyllama.cli import models, terminal
from pyllama.cli import options as shared
from pyllama.cli.options import Keywords


@click.command()
@click.argument("prompt")
@shared.source_option()
@click.option("--complete", is_flag=True, help="Continue the text, with no template.")
@shared.generation_options
@shared.model_options
@shared.cache_options
@shared.llm_options
@shared.adapter_options
def run(
    prompt: str,
    source: str | None,
    complete: bool,
    options: Keywords,
    settings: Keywords,
    llm_settings: Keywords,
    adapters: Keywords,
) -> None:
    """Stream the answer to a prompt."""
    with models.open_llm(source, parallel=1, **settings, **llm_settings) as llm:
        start = llm.stream_complete if complete else llm.stream_chat
        stream = start(prompt, adapters=models.open_adapters(llm.model, adapters), **options)
        for chunk in stream:
            terminal.show(chunk.text, end="")
        terminal.show()
        if (reply := stream.result()).finish_reason == "length":
            limit = "--max-tokens" if len(reply.tokens) == options.get("max_tokens") else "--n-ctx"
            terminal.complain(f"the answer was cut off by {limit}")
