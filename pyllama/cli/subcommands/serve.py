"""`pyllama serve`."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import click

import pyllama as pl
from pyllama.cli import flags, keywords, models, options, terminal
from pyllama.cli.options import Keywords
from pyllama.errors import Error

_KEY_VARIABLE = "PYLLAMA_API_KEY"
_PLACEMENT = ("threads", "gpu_layers", "devices", "rpc")  # the rest describe one model

_sharing_options = flags.bundle(
    "llm_settings",
    flags.count("--parallel", "Generations in one batch."),
    flags.count("--cache-tokens", "The pool of tokens that they share."),
)
_limit_options = flags.bundle(
    "limits",
    flags.one("--max-queue", "N", "Requests that may wait: 64.", type=click.IntRange(0)),
    flags.one("--max-body-bytes", "N", "Of a request: 32 MiB.", type=click.IntRange(1)),
)


@click.command()
@options.source_option()
@flags.one("--embedding", "SOURCE", "A model for /v1/embeddings.")
@flags.one("--reranker", "SOURCE", "A model for /v1/rerank.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@flags.one(
    "--port",
    "N",
    "0 picks a free one.",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
)
@click.option(
    "--api-key",
    metavar="KEY",
    # Not `envvar`, which would take an empty variable for none, and leave the server open.
    default=lambda: os.environ.get(_KEY_VARIABLE),
    help=f"What clients must send. The default is ${_KEY_VARIABLE}.",
)
@flags.many(
    "--allow-origin allow_origins", "ORIGIN", "A site whose pages may call the server, or *."
)
@flags.many("--allow-host allow_hosts", "NAME", "A name that the server goes by, or *.")
@flags.one(
    "--shutdown-timeout",
    "SECONDS",
    "How long requests may go on after SIGTERM or Ctrl-C.",
    type=click.IntRange(0, 86_400),
    default=60,
    show_default=True,
)
@click.option("--truncate", is_flag=True, help="Cut a text that is too long to embed or rerank.")
@_limit_options
@_sharing_options
@options.model_options
@options.cache_options
@options.llm_options
def serve(
    source: str | None,
    embedding: str | None,
    reranker: str | None,
    host: str,
    port: int,
    api_key: str | None,
    allow_origins: tuple[str, ...],
    allow_hosts: tuple[str, ...],
    shutdown_timeout: int,
    truncate: bool,
    limits: Keywords,
    settings: Keywords,
    llm_settings: Keywords,
) -> None:
    """Serve OpenAI's API over HTTP.

    It serves any combination of a chat model, an embedding model and a reranker, and prints its address
    on stderr. Beside a chat model, the other two take only --threads, --gpu-layers, --device and --rpc.
    """
    try:
        from pyllama.server import access, create_app, listening
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f'serve needs {error.name}: run pip install ".[server]" in a clone of pyllama'
        ) from None

    # Whatever can fail at once does so before the models load.
    key = None if api_key is None else access.checked_key(api_key)
    origins, hosts = access.checked_origins(allow_origins), access.checked_hosts(allow_hosts)
    with listening.listen(host, port) as listener, ExitStack() as owned:
        # While the models load, too, those who wait get an answer.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        served = _open(owned, source, embedding, reranker, settings, llm_settings)
        app = create_app(
            **served,
            **limits,
            api_key=key,
            allow_origins=origins,
            allow_hosts=hosts,
            truncate=truncate,
        )
        if api_key is None and not access.is_loopback(listener.getsockname()[0]):
            terminal.complain("other machines can reach this server, and it has no --api-key")
        server = listening.Server(app, shutdown_timeout, on_timeout=owned.close)
        server.run_until_signal(listener, lambda url: terminal.note(f"Serving on {url}"))


def _open(
    owned: ExitStack,
    source: str | None,
    embedding: str | None,
    reranker: str | None,
    settings: Keywords,
    llm_settings: Keywords,
) -> Keywords:
    served: Keywords = {}
    if source is not None or (embedding is None and reranker is None):
        source = models.source_or_default(source)
        llm_settings["projector"] = llm_settings.get("projector") or _own_projector(source)
        llm = models.open_llm(source, **settings, **llm_settings)
        served |= {"llm": owned.enter_context(llm), "llm_name": _name(source)}
        settings = {name: value for name, value in settings.items() if name in _PLACEMENT}
    elif llm_settings:
        raise click.UsageError(f"{keywords.flags_of(serve)[min(llm_settings)]} needs --model")
    for role, kind, named in [
        ("embedder", pl.Embedder, embedding),
        ("reranker", pl.Reranker, reranker),
    ]:
        if named is not None:
            task = kind(named, progress=terminal.shows_progress(), **settings)
            served |= {role: owned.enter_context(task), f"{role}_name": _name(named)}
    return served


def _own_projector(source: str) -> Path | None:
    """LLM would wait for the first image, and then a client would set off a download."""
    from pyllama import sources

    sources.resolve(source, progress=terminal.shows_progress())
    try:
        return sources.resolve_projector(source, progress=terminal.shows_progress())
    except Error as error:
        terminal.complain(f"images and audio will be refused: {error}")
        return None


def _name(source: str) -> str:
    """Clients learn a repository's name, but not where a file lies."""
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111  Path's own may raise
    is_local = path.exists() or Path(source).is_absolute() or source.startswith((".", "~"))
    name = Path(os.path.normpath(path)).name.removesuffix(".gguf") if is_local else source
    return name.encode(errors="replace").decode()
