"""Telling where a source points: at this machine or the hub, at a folder or a file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama.errors import InvalidArgumentError, ModelError
from pyllama.sources import local
from pyllama.sources.origin import Address

Source = str | os.PathLike[str]
"""A GGUF path, a folder, `org/repo`, `org/repo/file.gguf` or a hub URL; `:QUANT` may follow."""

_WITH_KIND = re.compile(r"(?P<place>.+):(?P<kind>[A-Za-z][\w-]*)")


@contextmanager
def located(
    source: Source, progress: Progress, *, task: str = "get", as_last_seen: bool = False
) -> Iterator[Address]:
    """Open a source. Inside, the errors of the system and of the hub's client become ours."""
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise checks.invalid("source", "a path or a model's name", source)
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InvalidArgumentError(f"progress must be a bool or a callable, not {progress!r}")

    watched = _WatchedProgress(progress)
    try:
        name, kind = _split_kind(text)
        if _is_local(source, name):
            yield local.locate(name, kind, watched.progress)
        else:
            from pyllama.sources import hub

            with hub.located(name, kind, watched.progress, as_last_seen) as place:
                yield place
    except OSError as error:
        if error is watched.raised:
            raise
        raise ModelError(f"cannot {task} the model {text}: {error}") from error


def anchored(source: Source) -> Source:
    """The same source, in a form that a change of the current folder does not affect."""
    text = os.fspath(source)
    return local.absolute(text) if _is_local(source, _split_kind(text)[0]) else source


def _is_local(source: Source, name: str) -> bool:
    return local.exists(name) or local.is_surely_a_path(name) or not isinstance(source, str)


def _split_kind(text: str) -> tuple[str, str | None]:
    """Part `place:QUANT`, unless the colon belongs to the name of something on disk."""
    match = _WITH_KIND.fullmatch(text)
    if match is None or local.exists(text):
        return text, None
    return match["place"], match["kind"].upper()


class _WatchedProgress:
    """Notes what the caller's callback raises, which must not pass for a fault of the model."""

    def __init__(self, progress: Progress) -> None:
        self.raised: OSError | None = None
        self.progress = progress
        if callable(progress):
            self._callback = progress
            self.progress = self._report

    def _report(self, fraction: float) -> None:
        try:
            self._callback(fraction)
        except OSError as error:
            self.raised = error
            raise
