"""Gives each row its result, and works out only those that an earlier run has not."""

import hashlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from pyllama.cli import terminal
from pyllama.cli.outputs.store import Key, Result, Store
from pyllama.cli.tables.rows import Row
from pyllama.errors import InvalidArgumentError

Answered = tuple[Row, Result]

ELSEWHERE = "Name another output, or delete this one"


class Work(ABC):
    """What a command does with rows."""

    @property
    @abstractmethod
    def settings(self) -> str:
        """A digest of all that decides the results, the rows aside."""

    def has_settings(self, settings: str) -> bool:
        return settings == self.settings

    @abstractmethod
    def asked(self, row: Row) -> str:
        """All of a row that decides its result."""

    @abstractmethod
    def still_holds(self, row: Row, result: Result) -> bool:
        """Whether this run's limits would give no better one."""

    @abstractmethod
    def answers(self, rows: Iterable[Row]) -> Iterator[list[Answered]]:
        """In order, in the groups in which they become known. A failed result has an `error`."""


def digest(text: str, length: int = 12) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


def require_settings(work: Work, settings: str, path: Path) -> None:
    if not work.has_settings(settings):
        raise InvalidArgumentError(
            f"{path} was begun with another model or other options. {ELSEWHERE}"
        )


class Resumed:
    """A result is found by its row's content, so rows may be added, dropped and moved."""

    def __init__(
        self, store: Store, work: Work, rows: Iterable[Row], path: Path, size: int
    ) -> None:
        """`size` is that of the rows' digests."""
        self._store, self._work = store, work
        self._keyed = ((row, store.key(digest(work.asked(row), size))) for row in rows)
        self._stored = len(store)
        self.unclaimed = 0
        """How many stored results answer no row."""
        if self._stored:
            require_settings(work, store.fact("settings", work.settings), path)
            self._plan(path)
        store.note(settings=work.settings)

    def __iter__(self) -> Iterator[Answered]:
        if not self._stored:
            yield from self._answered(self._keyed)
            return
        new = self._answered(entry for entry, _ in self._store.planned(only_due=True))
        for (row, key), is_due in self._store.planned(only_due=False):
            yield next(new) if is_due else (row, self._store.get(key) or {})

    def _plan(self, path: Path) -> None:
        """All the rows are read first, so that the wrong input is refused before anything changes."""
        claimed = kept = 0
        for row, key in self._keyed:
            result = self._store.get(key)
            holds = result is not None and self._work.still_holds(row, result)
            self._store.plan((row, key), is_due=not holds)
            claimed, kept = claimed + (result is not None), kept + holds
        if not claimed:
            raise InvalidArgumentError(
                f"{path} is from another input: no row is the same. {ELSEWHERE}"
            )
        self.unclaimed = self._stored - claimed
        terminal.note(f"{path} has {kept:,} results already.")

    def _answered(self, keyed: Iterable[tuple[Row, Key]]) -> Iterator[Answered]:
        keys: deque[Key] = deque()

        def rows() -> Iterator[Row]:
            for row, key in keyed:
                keys.append(key)
                yield row

        for group in self._work.answers(rows()):
            for _, result in group:
                key = keys.popleft()
                if "error" not in result:
                    self._store.is_needed = True
                    self._store.put(key, result)
            self._store.commit()
            yield from group
