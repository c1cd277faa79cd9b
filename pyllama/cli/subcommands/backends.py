"""The commands about devices: `backend`, `doctor` and `rpc`."""

import dataclasses
import logging
import signal
from collections.abc import Iterator

import click

import pyllama as pl
from pyllama.cli import flags, terminal
from pyllama.cli import options as shared

_name = click.argument(
    "name", type=click.Choice(["cuda", "vulkan", "metal", "rpc"], case_sensitive=False)
)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.note(record.getMessage())


@click.group()
def backend() -> None:
    """Add or remove a GPU or RPC plugin."""


@backend.command()
@_name
def install(name: "pl.backends.Name") -> None:
    """Compile a plugin for this user. An interrupted build goes on where it stopped.

    The status is 1 if it does not compile or is broken. Lacking a driver is no error.
    """
    logger, notes = logging.getLogger("pyllama.backends"), _Notes()
    logger.addHandler(notes)
    try:
        result = pl.backends.install(name, progress=terminal.shows_progress())
    except KeyboardInterrupt:
        terminal.complain(f"stopped, and {name} is not installed. Run this again to go on.")
        raise
    finally:
        logger.removeHandler(notes)
    if result.state == "broken":
        raise click.ClickException(f"{name} was compiled, but {result.reason}")
    terminal.show_table([(name, _state(result))])


@backend.command("list")
@shared.json_option
def list_backends(as_json: bool) -> None:
    """Say of each backend whether it is ready, and if not, why.

    --json prints a list, with name, state, path and reason for each.
    """
    backends = pl.backends.status()
    if as_json:
        terminal.show_json(list(map(_as_data, backends)))
    else:
        terminal.show_table((backend.name, _state(backend)) for backend in backends)


@backend.command()
@_name
def remove(name: "pl.backends.Name") -> None:
    """Remove a plugin, and what an unfinished build has left."""
    terminal.note(f"Removed {name}." if pl.backends.remove(name) else f"{name} was not installed.")


@click.command()
@shared.json_option
def doctor(as_json: bool) -> None:
    """Show the engine, the devices and the backends.

    The status is 1 if a plugin is broken, or if there is a GPU that no plugin reaches.

    --json prints the fields of pyllama.system_info().
    """
    info = pl.system_info()
    if as_json:
        terminal.show_json(
            {**dataclasses.asdict(info), "backends": [*map(_as_data, info.backends)]}
        )
    else:
        terminal.show_table(_report(info))
    gpu_is_idle = not any("gpu" in device.kind for device in info.devices)
    for backend in info.backends:
        if backend.state == "broken" or (gpu_is_idle and backend.name == info.suited_backend):
            raise click.ClickException(f"{backend.name} is not used, since {backend.reason}")


@click.command()
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="The IPv4 address to listen on."
)
@click.option(
    "--port",
    default=50052,
    show_default=True,
    type=click.IntRange(0, 65535),
    help="0 picks a free one.",
)
@flags.one("--device devices", "NAME", "Default: the GPUs, or else the CPU.", multiple=True)
@shared.threads_option
def rpc(host: str, port: int, devices: tuple[str, ...], threads: int | None) -> None:
    """Lend this machine's devices to another.

    There is no authentication: whoever reaches the port can run code on this machine.

    Once it accepts clients, it prints a line such as "Serving CPU on 127.0.0.1:50052".
    """
    from pyllama.core.native.rpc import serve

    def announce(endpoint: str, served: "list[pl.Device]") -> None:
        if not endpoint.startswith("127."):
            terminal.complain("there is no authentication, so keep this port on a trusted network")
        # The engine cannot be told to stop, so Python must not shut down around it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        terminal.show(f"Serving {', '.join(device.name for device in served)} on {endpoint}")

    serve(host, port, devices, threads, announce)


def _report(info: "pl.SystemInfo") -> Iterator[tuple[str, object]]:
    from pyllama.core.native import kernels

    yield "pyllama", pl.__version__
    yield "Engine", f"{info.engine} {info.commit}"
    yield "CPU variant", f"{info.cpu_variant} ({' '.join(info.cpu_features)})"
    yield "CPU kernels", info.kernels or f"llama.cpp's: {kernels.why_none()}"
    yield "Threads", info.threads
    for device in info.devices:
        free = info.memory_free if device.kind == "cpu" else device.memory_free
        yield f"Device {device.name}", f"{device.description}, {free / 2**30:,.1f} GiB free"
    for backend in info.backends:
        yield f"Backend {backend.name}", _state(backend)


def _state(backend: "pl.backends.Backend") -> str:
    return f"{backend.state}: {backend.reason or backend.path}"


def _as_data(backend: "pl.backends.Backend") -> dict[str, object]:
    return {**dataclasses.asdict(backend), "path": backend.path and str(backend.path)}
