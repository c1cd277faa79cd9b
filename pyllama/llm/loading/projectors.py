"""An LLM's projector, which may be found and loaded only when media first come."""

import functools
import threading
import warnings
from pathlib import Path

from pyllama._base.progress import Progress
from pyllama.core.media.projector import Projector, ProjectorSettings
from pyllama.errors import Error, UnsupportedError
from pyllama.sources import Source, resolve, resolve_projector
from pyllama.sources.lookup import anchored
from pyllama.sources.opening import Model


class ProjectorSource:
    """A projector that was named is loaded at once, and the model's own when it is first needed."""

    def __init__(
        self, source: Source | Model, model: Model, threads: int | None, progress: Progress
    ) -> None:
        self._open = functools.partial(Projector, model, n_threads=threads, progress=progress)
        self._own = model.path if isinstance(source, Model) else anchored(source)
        self._progress = progress
        self._lock = threading.RLock()
        self._projector: Projector | None = None
        self._looks_for_own = False
        self._settings = ProjectorSettings()

    def choose(self, choice: Source | bool | None, settings: ProjectorSettings) -> None:
        """If the new one cannot be loaded, the old one stays."""
        loaded = None
        if choice is not None and not isinstance(choice, bool):
            path = resolve_projector(choice, progress=self._progress)
            path = path or resolve(choice, progress=self._progress)
            loaded = self._open(path, settings=settings)
        with self._lock:
            self.close()
            self._projector, self._looks_for_own, self._settings = loaded, choice is True, settings

    def find(self) -> Projector | None:
        with self._lock:
            if self._projector is None and self._looks_for_own:
                path = resolve_projector(self._own, progress=self._progress)
                self._projector = self._open(path, settings=self._settings) if path else None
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
