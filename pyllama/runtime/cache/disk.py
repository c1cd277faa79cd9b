"""The cache's third tier, as the worker sees it: other threads do its reading and writing."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from pyllama._base import waiting
from pyllama.runtime.cache.entry import Entry, Key
from pyllama.runtime.cache.folder import LEAST_TOKENS, Folder
from pyllama.runtime.worker import Worker

_MOST_PENDING_BYTES = 2**30  # past which a slow disk misses some, so as not to fill the memory


class Disk:
    def __init__(self, folder: Folder) -> None:
        self.on_answer: Callable[[], object] = lambda: None
        self.folder = folder
        self._reader, self._writer = (
            Worker("LLM", f"pyllama-{each}") for each in ("read", "write")
        )
        self._pending: deque[tuple[Future[None], int]] = deque()

    def find(self, key: Key, tokens: list[int], at_hand: int) -> Future[Entry | None]:
        found = self._reader.call(partial(self.folder.find, key, tokens, at_hand))
        found.add_done_callback(lambda _: self.on_answer())
        return found

    def wants(self, key: Key, tokens: list[int], *, last_chance: bool) -> bool:
        """Until its last chance, a sequence that grows is written each time that a quarter is new."""
        while self._pending and self._pending[0][0].done():
            self._pending.popleft()
        if (
            len(tokens) < LEAST_TOKENS
            or sum(size for _, size in self._pending) > _MOST_PENDING_BYTES
        ):
            return False
        new = len(tokens) - self.folder.known(key, tokens)
        return new >= max(LEAST_TOKENS, 0 if last_chance else len(tokens) // 4)

    def put(self, entry: Entry) -> None:
        if entry.size <= self.folder.budget:
            self._pending.append((self._writer.call(partial(self.folder.put, entry)), entry.size))

    def flush(self) -> None:
        wait([written for written, _ in self._pending])

    def clear(self) -> None:
        """It waits, so it is not for the worker."""
        waiting.result(self._writer.call(self.folder.clear))

    def close(self) -> None:
        self.flush()
        self._reader.stop()
        self._writer.stop()
        self.on_answer = lambda: None  # which refers to its owner
