"""A name becomes a local GGUF file.

The hub client and the importer are slow to import, so they load on first use.
"""

from pathlib import Path

from pyllama._progress import Progress
from pyllama.sources import models, projectors
from pyllama.sources.export import convert, quantize
from pyllama.sources.lookup import Source, located

__all__ = ["Source", "convert", "quantize", "resolve", "resolve_projector"]


def resolve(source: Source, *, progress: Progress = False) -> Path:
    """Give the GGUF file that `source` names, downloading and importing it if need be.

    For a split model this is the first shard, and the others lie beside it.
    """
    with located(source, progress) as place:
        return models.find(place)


def resolve_projector(source: Source, *, progress: Progress = False) -> Path | None:
    """Give the projector for images or audio that belongs to `source`, if it has one.

    After `resolve`, it is from the same commit as the model, and the hub is not asked again.
    """
    with located(source, progress, as_last_seen=True) as place:
        return projectors.find(place)
