"""What `Llama.set_cache` takes: budgets for the tiers of an `LLM`'s prompt cache."""

import os
from typing import Any, NoReturn

from pyllama._base.reprs import described
from pyllama.errors import UnsupportedError


class BaseLlamaCache:
    def __init__(self, capacity_bytes: int = 2**31) -> None:
        self.capacity_bytes = capacity_bytes

    def __repr__(self) -> str:
        return described(self, f"of up to {self.capacity_bytes:,} bytes")

    def _refuse(self, *arguments: object) -> NoReturn:
        raise UnsupportedError(
            f"a {type(self).__name__} cannot be used as a mapping: use save_state and load_state"
        )

    __getitem__ = __setitem__ = __contains__ = _refuse


class LlamaRAMCache(BaseLlamaCache):
    """Keeps in RAM the prompts that leave the context, as `LLM`'s `cache_bytes` does.

    Attributes:
        capacity_bytes: The most that it holds.
    """


class LlamaDiskCache(BaseLlamaCache):
    """Keeps prompts in a folder, for a restart too, as `LLM`'s `cache_dir` does.

    Attributes:
        cache_dir: The folder.
        capacity_bytes: The most that it holds.
    """

    def __init__(
        self, cache_dir: str | os.PathLike[str] = ".cache/llama_cache", capacity_bytes: int = 2**31
    ) -> None:
        super().__init__(capacity_bytes)
        self.cache_dir = cache_dir


LlamaCache = LlamaRAMCache


def tiers_of(cache: object) -> dict[str, Any]:
    """As keywords of `LLM`. Without a cache, a program expects its memory not to grow."""
    if cache is None:
        return {"cache_bytes": 0}
    if type(cache) is LlamaRAMCache:
        return {"cache_bytes": cache.capacity_bytes}
    if type(cache) is LlamaDiskCache:
        folder = {"cache_dir": cache.cache_dir, "cache_dir_bytes": cache.capacity_bytes}
        return {"cache_bytes": 0, **folder}
    raise UnsupportedError(
        f"set_cache takes a LlamaRAMCache or a LlamaDiskCache, not a {type(cache).__name__}"
    )
