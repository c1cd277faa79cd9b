"""A name becomes a local GGUF file.

The hub client and the importer are slow to import, so they load on first use.
"""

import os
import re
from pathlib import Path

from pyllama._progress import Progress
from pyllama.errors import InvalidArgumentError, ModelError
from pyllama.sources import local

__all__ = ["Source", "resolve"]

Source = str | os.PathLike[str]
"""A GGUF path, a folder, `org/repo`, `org/repo/file.gguf` or a hub URL; `:QUANT` may follow."""

_WITH_KIND = re.compile(r"(?P<place>.+):(?P<kind>[A-Za-z][\w-]*)")


def resolve(source: Source, *, progress: Progress = False) -> Path:
    """Give the GGUF file that `source` names, downloading and importing it if need be.

    For a split model this is the first shard, and the others lie beside it.
    """
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InvalidArgumentError(f"source must be a path or a model's name, not {source!r}")
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InvalidArgumentError(f"progress must be a bool or a callable, not {progress!r}")

    watched = _WatchedProgress(progress)
    try:
        return _resolve(text, isinstance(source, str), watched.progress)
    except OSError as error:
        if error is watched.raised:
            raise
        raise ModelError(f"cannot get the model {text}: {error}") from error


def _resolve(text: str, may_be_remote: bool, progress: Progress) -> Path:
    place, kind = _split_kind(text)
    if local.exists(place) or local.is_surely_a_path(place) or not may_be_remote:
        return local.resolve(place, kind, progress)

    from pyllama.sources import hub

    return hub.resolve(place, kind, progress)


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
