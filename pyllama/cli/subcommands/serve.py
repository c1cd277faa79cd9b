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

_KEY_VARIABLE = "PYLLAMA_API_KEY"
_PLACEMENT = ("threads", "gpu_layers", "devices", "rpc")  # the rest describe one model
_OF_ONE_MODEL = ("template", "projector", "loras", "control_vectors")

_sharing_options = flags.bundle(
    "llm_settings",
    flags.count("--parallel", "Generations in one batch."),
    flags.count("--cache-tokens", "The pool of tokens that they share."),
    flags.count("--cache-bytes", "RAM for prompts that have left the pool."),
    flags.count("--cache-dir-bytes", "The most in --cache-dir."),
    flags.one(
        "--idle-timeout", "SECONDS", "Unload a chat model that has been idle so long.", type=float
    ),
)
_limit_options = flags.bundle(
    "limits",
    flags.one("--max-queue", "N", "Requests that may wait: 64.", type=click.IntRange(0)),
    flags.one("--max-body-bytes", "N", "Of a request: 32 MiB.", type=click.IntRange(1)),
)


@click.command()
@flags.many("-m --model source", "SOURCE", options.SOURCE_HELP)
@flags.one("--embedding", "SOURCE", "A model for /v1/embeddings.")
@flags.one("--reranker", "SOURCE", "A model for /v1/rerank.")
@flags.one("--speaker", "SOURCE", "A model for /v1/audio/speech.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@flags.one(
    "--port",
    "N",
    "0 picks a free one.",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
)
@flags.many(
    "--api-key",
    "KEY",
    f"What clients must send. The default is ${_KEY_VARIABLE}, with spaces between several.",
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
    source: tuple[str, ...],
    embedding: str | None,
    reranker: str | None,
    speaker: str | None,
    host: str,
    port: int,
    api_key: tuple[str, ...],
    allow_origins: tuple[str, ...],
    allow_hosts: tuple[str, ...],
    shutdown_timeout: int,
    truncate: bool,
    limits: Keywords,
    settings: Keywords,
    llm_settings: Keywords,
) -> None:
    """Serve OpenAI's and Anthropic's APIs over HTTP.

    It serves any combination of chat models, an embedding model, a reranker and a speaker, and prints
    its address on stderr. Beside a chat model, the others take only --threads, --gpu-layers, --device
    and --rpc.
    """
    try:
        from pyllama.server import access, create_app, listening
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f'serve needs {error.name}: run pip install ".[server]" in a clone of pyllama'
        ) from None

    # Whatever can fail at once does so before the models load.
    if not api_key and (variable := os.environ.get(_KEY_VARIABLE)) is not None:
        api_key = (*variable.split(),) or (variable,)  # an empty one must not leave the server open
    keys = access.checked_keys(api_key) if api_key else None
    origins, hosts = access.checked_origins(allow_origins), access.checked_hosts(allow_hosts)
    with listening.listen(host, port) as listener, ExitStack() as owned:
        # While the models load, too, those who wait get an answer.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        others = {"embedder": embedding, "reranker": reranker, "speaker": speaker}
        served = _open(owned, source, others, settings, llm_settings)
        app = create_app(
            **served,
            **limits,
            api_key=keys,
            allow_origins=origins,
            allow_hosts=hosts,
            truncate=truncate,
        )
        if not keys and not access.is_loopback(listener.getsockname()[0]):
            terminal.complain("other machines can reach this server, and it has no --api-key")
        server = listening.Server(app, shutdown_timeout, on_timeout=owned.close)
        server.run_until_signal(listener, lambda url: terminal.note(f"Serving on {url}"))


def _open(
    owned: ExitStack,
    sources: tuple[str, ...],
    others: dict[str, str | None],
    settings: Keywords,
    llm_settings: Keywords,
) -> Keywords:
    served: Keywords = {}
    if sources or all(named is None for named in others.values()):
        served = _open_chat(
            owned, sources or (models.source_or_default(None),), settings | llm_settings
        )
        settings = {name: value for name, value in settings.items() if name in _PLACEMENT}
    elif llm_settings:
        raise click.UsageError(f"{keywords.flags_of(serve)[min(llm_settings)]} needs --model")
    kinds = {"embedder": pl.Embedder, "reranker": pl.Reranker, "speaker": pl.Speaker}
    for role, kind in kinds.items():
        if (named := others[role]) is not None:
            task = kind(named, progress=terminal.shows_progress(), **settings)
            served |= {role: owned.enter_context(task), f"{role}_name": _name(named)}
    return served


def _open_chat(owned: ExitStack, sources: tuple[str, ...], settings: Keywords) -> Keywords:
    from pyllama.llm.loading.projectors import own_projector
    from pyllama.sources import resolve

    named = {_name(source): source for source in sources}
    if len(named) < len(set(sources)):
        raise click.UsageError("two models would have the same name: rename one of the files")
    if len(named) > 1 and (misplaced := settings.keys() & _OF_ONE_MODEL):
        flag = keywords.flags_of(serve)[min(misplaced)]
        raise click.UsageError(f"{flag} goes with a single --model")
    if len(named) > 1 or "idle_timeout" in settings:
        return {"llm": owned.enter_context(models.open_pool(named, **settings))}
    [(name, source)], progress = named.items(), terminal.shows_progress()
    if "projector" not in settings:
        resolve(source, progress=progress)
        settings["projector"] = own_projector(source, progress)
    return {"llm": owned.enter_context(models.open_llm(source, **settings)), "llm_name": name}


def _name(source: str) -> str:
    """Clients learn a repository's name, but not where a file lies."""
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111  Path's own may raise
    is_local = path.exists() or Path(source).is_absolute() or source.startswith((".", "~"))
    name = Path(os.path.normpath(path)).name.removesuffix(".gguf") if is_local else source
    return name.encode(errors="replace").decode()
