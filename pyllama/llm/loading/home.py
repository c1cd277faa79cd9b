"""Where an LLM's model came from, and what comes with it there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pyllama._base.progress import Progress
from pyllama.sources import Source, companions
from pyllama.sources.lookup import located
from pyllama.sources.opening import Model
from pyllama.sources.origin import Address, Origin


class Home:
    """For the time of one load, since it lists the files only once."""

    def __init__(self, source: Source | Model) -> None:
        self.source = source.path if isinstance(source, Model) else source
        self._origin: Origin | None = None

    def head(self, progress: Progress) -> Path | None:
        with self._visited(progress) as place:
            return companions.head(place)

    def projector(self) -> Path | bool:
        """True if it has yet to be fetched."""
        with self._visited(False) as place:
            return companions.projector_at_hand(place)

    @contextmanager
    def _visited(self, progress: Progress) -> Iterator[Address]:
        with located(self.source, progress, as_last_seen=True) as place:
            self._origin = self._origin or place.origin
            yield replace(place, origin=self._origin)
