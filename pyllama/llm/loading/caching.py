"""The sizes and the place of an LLM's prompt cache."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cachetools.func import ttl_cache

from pyllama._base import checks, machine
from pyllama.core.context import saving
from pyllama.core.context.executor import Executor
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.cache.disk import Disk
from pyllama.runtime.cache.folder import Folder
from pyllama.runtime.cache.prompt_cache import Allowance, PromptCache
from pyllama.runtime.cache.ram import Ram
from pyllama.runtime.cache.tiers import Tiers

_MOST_CHECKPOINT_BYTES = 512 * 2**20
_MOST_RAM_BYTES = 8 * 2**30
_DISK_BYTES = 16 * 2**30


@dataclass(frozen=True)
class Caching:
    checkpoint_bytes: int | None
    max_checkpoints: int | None
    cache_bytes: int | None
    cache_dir_bytes: int | None
    cache_dir: Path | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and name != "cache_dir":
                checks.integer(name, value, 0, sys.maxsize)
        if self.cache_dir_bytes is not None and self.cache_dir is None:
            raise InvalidArgumentError("cache_dir_bytes needs a cache_dir")

    def start(self, executor: Executor) -> PromptCache:
        if (size := self.checkpoint_bytes) is None:
            size = min(_MOST_CHECKPOINT_BYTES, machine.free_memory() // 4)
        most = sys.maxsize if self.max_checkpoints is None else self.max_checkpoints
        ram, disk = Ram(_ram_budget(self.cache_bytes, executor.model.weight_bytes)), None
        if self.cache_dir:
            budget = _DISK_BYTES if self.cache_dir_bytes is None else self.cache_dir_bytes
            folder = Folder(self.cache_dir, budget, saving.fingerprints(executor), executor.traits)
            disk = Disk(folder)
        return PromptCache(executor, Allowance(size, most), Tiers(executor, ram, disk))


def made_folder(given: str | os.PathLike[str] | None) -> Path | None:
    if given is None:
        return None
    path = checks.path("cache_dir", given).absolute()
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cache_dir={path} cannot be made: {error.strerror}") from None
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        raise InvalidArgumentError(f"cache_dir={path} cannot be read and written")
    return path


def _ram_budget(given: int | None, weight_bytes: int) -> Callable[[int], int]:
    """Mapped weights count as free memory, but to take theirs would make each step read the disk."""
    if given is not None:
        return lambda held: given
    free = ttl_cache(1, ttl=1)(lambda: machine.free_memory())
    return lambda held: min(_MOST_RAM_BYTES, max(free() + held - weight_bytes, 0) // 4)
