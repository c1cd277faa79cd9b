"""A name becomes a local GGUF file.

The hub client and the importer are slow to import, so they load on first use.
"""

from pathlib import Path

from pyllama._base.progress import Progress
from pyllama.sources import companions, models
from pyllama.sources.export import convert, quantize
from pyllama.sources.lookup import Source, located
from pyllama.sources.stock import CachedModel, cached_models, remove_cached

__all__ = [
    "CachedModel",
    "Source",
    "cached_models",
    "convert",
    "quantize",
    "remove_cached",
    "resolve",
    "resolve_projector",
]


def resolve(source: Source, *, progress: Progress = False) -> Path:
    """Give the GGUF file that `source` names, downloading and importing it if need be.

    For a split model this is the first shard, and the others lie beside it.

    Args:
        source: A GGUF file, a folder, or `"org/repo[:QUANT]"`.
        progress: True for a bar on stderr, or a function of the fraction done, from 0 to 1. It runs
            once for the download, and again for the import.

    Raises:
        ModelError: It cannot be found, fetched or imported.
    """
    with located(source, progress) as place:
        return models.find(place)


def resolve_projector(source: Source, *, progress: Progress = False) -> Path | None:
    """Give the projector for images or audio that belongs to `source`, if it has one.

    After `resolve`, it is from the same commit as the model, and the hub is not asked again.

    In a repository, it is the `mmproj` file beside or above the model. In a local folder, it is the one
    that is named after the model, and one like `mmproj-F16.gguf` counts only if there is no other
    model. Of several, the first of F16, BF16, F32 and Q8_0 is taken. An `mmproj` file stands for
    itself. A safetensors model's is converted at F16 and cached, which needs the `convert` extra.
    """
    with located(source, progress, as_last_seen=True) as place:
        return companions.projector(place)
