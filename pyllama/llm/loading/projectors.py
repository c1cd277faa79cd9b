"""An LLM's projector, which may be found and loaded only when media first come."""

import threading
import warnings
from contextlib import suppress
from pathlib import Path

from pyllama._base.progress import Progress
from pyllama.core.media import needs
from pyllama.core.media.needs import MediaNeeds, ProjectorFile, ProjectorSettings
from pyllama.core.media.projector import Projector, as_placed
from pyllama.core.model.model import loaded
from pyllama.errors import Error, UnsupportedError
from pyllama.llm.loading.home import Home
from pyllama.sources import Source, resolve_projector
from pyllama.sources.lookup import anchored
from pyllama.sources.opening import Model, named_projector

Choice = ProjectorFile | bool
"""A projector's file, True for the model's own, or False for none."""


def resolved(projector: Source | bool | None, progress: Progress) -> Choice:
    if projector is None or isinstance(projector, bool):
        return bool(projector)
    return ProjectorFile(named_projector(projector, progress))


def at_hand(choice: Choice, home: Home) -> Choice:
    """The model's own stays True while it has not been fetched. Its faults wait until it is used."""
    if choice is not True:
        return choice
    with suppress(Error):
        found = home.projector()
        return found if isinstance(found, bool) else ProjectorFile(found)
    return False


def needs_of(found: Choice, model: Model, settings: ProjectorSettings) -> MediaNeeds:
    """Of the one that is `at_hand`."""
    parts = loaded(model)
    if isinstance(found, bool):
        return needs.expected(parts.header, settings) if found else MediaNeeds()
    with suppress(Error):  # loading it will say what is wrong
        return found.needs(as_placed(model, settings), trial=parts.loader.tried is not None)
    return MediaNeeds()


class ProjectorSource:
    """A projector that was named is loaded at once, and the model's own when it is first needed."""

    def __init__(self, own: Source, model: Model, threads: int | None, progress: Progress) -> None:
        self._model, self._threads, self._progress = model, threads, progress
        self._own = anchored(own)
        self._lock = threading.RLock()
        self._projector: Projector | None = None
        self._looks_for_own = False
        self._settings, self._n_ubatch = ProjectorSettings(), 0

    def choose(self, choice: Choice, settings: ProjectorSettings, n_ubatch: int) -> None:
        """If the new one cannot be loaded, the old one stays."""
        self._n_ubatch = n_ubatch
        opened = None if isinstance(choice, bool) else self._open(choice, settings)
        with self._lock:
            self.close()
            self._projector, self._looks_for_own, self._settings = opened, choice is True, settings

    def _open(self, file: ProjectorFile, settings: ProjectorSettings) -> Projector:
        return Projector(self._model, file, self._threads, settings, self._n_ubatch, self._progress)

    def find(self) -> Projector | None:
        with self._lock:
            if self._projector is None and self._looks_for_own:
                path = resolve_projector(self._own, progress=self._progress)
                self._projector = self._open(ProjectorFile(path), self._settings) if path else None
            return self._projector

    def __call__(self) -> Projector:
        if (projector := self.find()) is None:
            raise UnsupportedError("images and audio need a projector: pass projector=")
        return projector

    def forget(self) -> None:
        if self._projector:
            self._projector.forget()

    def close(self) -> None:
        if self._projector:
            self._projector.close()


def own_projector(source: Source, progress: Progress) -> Path | None:
    """Fetched now, for a server, whose clients must not set off a download."""
    try:
        found = resolve_projector(source, progress=progress)
    except Error as error:
        warnings.warn(f"images and audio will be refused: {error}", RuntimeWarning, stacklevel=3)
        return None
    return found and found.absolute()
