"""An LLM's projector, which may be found and loaded only when media first come."""

import threading
import warnings
from contextlib import suppress
from pathlib import Path

from pyllama._base.progress import Progress
from pyllama.core.media import needs
from pyllama.core.media.needs import MediaNeeds, ProjectorSettings
from pyllama.core.media.projector import Projector, as_placed
from pyllama.core.model.model import loaded
from pyllama.errors import Error, UnsupportedError
from pyllama.sources import Source, companions, resolve_projector
from pyllama.sources.lookup import anchored, located
from pyllama.sources.opening import Model, named_projector

Choice = Path | bool
"""A projector's file, True for the model's own, or False for none."""


def resolved(projector: Source | bool | None, progress: Progress) -> Choice:
    if projector is None or isinstance(projector, bool):
        return bool(projector)
    return named_projector(projector, progress)


def at_hand(choice: Choice, model: Source) -> Choice:
    """The model's own stays True while it has not been fetched. Its faults wait until it is used."""
    if choice is not True:
        return choice
    with suppress(Error), located(model, False, as_last_seen=True) as place:
        return companions.projector_at_hand(place)
    return False


class ProjectorSource:
    """A projector that was named is loaded at once, and the model's own when it is first needed."""

    def __init__(
        self, source: Source | Model, model: Model, threads: int | None, progress: Progress
    ) -> None:
        self._model, self._threads, self._progress = model, threads, progress
        self._own = model.path if isinstance(source, Model) else anchored(source)
        self._lock = threading.RLock()
        self._projector: Projector | None = None
        self._looks_for_own = False
        self._settings, self._n_ubatch = ProjectorSettings(), 0

    def needs(self, choice: Choice, settings: ProjectorSettings) -> MediaNeeds:
        parts, found = loaded(self._model), at_hand(choice, self._own)
        if isinstance(found, bool):
            return needs.expected(parts.header, settings) if found else MediaNeeds()
        with suppress(Error):  # loading it will say what is wrong
            trial = parts.loader.tried is not None
            return needs.measured(found, as_placed(self._model, settings), trial=trial)
        return MediaNeeds()

    def choose(self, choice: Choice, settings: ProjectorSettings, n_ubatch: int) -> None:
        """If the new one cannot be loaded, the old one stays."""
        self._n_ubatch = n_ubatch
        opened = None if isinstance(choice, bool) else self._open(choice, settings)
        with self._lock:
            self.close()
            self._projector, self._looks_for_own, self._settings = opened, choice is True, settings

    def _open(self, path: Path, settings: ProjectorSettings) -> Projector:
        return Projector(self._model, path, self._threads, settings, self._n_ubatch, self._progress)

    def find(self) -> Projector | None:
        with self._lock:
            if self._projector is None and self._looks_for_own:
                path = resolve_projector(self._own, progress=self._progress)
                self._projector = self._open(path, self._settings) if path else None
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
