"""An output file: claimed by one run, and never replaced by less than it held."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock
import xxhash

from pyllama._base import atomic
from pyllama.cli.outputs.store import Store
from pyllama.cli.outputs.work import ELSEWHERE, Answered, Resumed, Work
from pyllama.cli.tables import writing
from pyllama.cli.tables.rows import Cells, Row
from pyllama.cli.tables.writing import Writer
from pyllama.errors import InvalidArgumentError

_DIGEST_SIZE = 32


class Output:
    def __init__(self, path: Path, file: BinaryIO, store: Store) -> None:
        self.path, self.file, self.store = path, file, store
        self.size = os.fstat(file.fileno()).st_size
        self.rows = 0
        """How many it held when this run began."""

    def require_in_place(self) -> None:
        """Results that go to a deleted file are lost, and those in an emptied one are misplaced."""
        status = os.fstat(self.file.fileno())
        is_same = self.path.exists() and os.path.samestat(self.path.stat(), status)
        if not is_same or status.st_size != self.size:
            raise InvalidArgumentError(
                f"{self.path} was deleted or changed while it was being written"
            )

    def require_ours(self) -> None:
        """It is about to be written anew, which must not cost anyone's own file or edits."""
        if self.size:
            self.file.seek(0)
            if (rows := self.store.fact("outputs", {}).get(_content(self.file))) is None:
                raise InvalidArgumentError(
                    f"{self.path} has been edited. To go on with its results, rename it and put an "
                    "empty file in its place"
                    if len(self.store)
                    else f"{self.path} was not written by this command, or has lost "
                    f"{self.store.path.name}. {ELSEWHERE}"
                )
            self.rows = rows

    def results(self, work: Work, rows: Iterable[Row]) -> Iterator[Answered]:
        return iter(Resumed(self.store, work, rows, self.path, _DIGEST_SIZE))

    @contextmanager
    def writing(
        self,
        kind: str,
        columns: Iterable[str],
        results: Iterable[str],
        types: Cells,
        width: int = 0,
    ) -> Iterator[Writer]:
        """A run that ends early still writes its rows, if they are more than the file had."""
        stopped: list[BaseException] = []
        with self.replacing() as draft:
            writer = writing.opened(kind, draft, columns, results, types, width)
            with closing(writer):
                try:
                    yield writer
                except (Exception, KeyboardInterrupt) as error:
                    if writer.count <= self.rows or isinstance(error, OSError | sqlite3.Error):
                        raise
                    stopped.append(error)
                writer.finish()
            self._remember(draft, writer.count)
        if stopped:
            raise stopped.pop()

    @contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        """It closes the old file, which Windows could not replace otherwise."""
        with atomic.replacing(self.path.resolve()) as path, path.open("w+b") as draft:
            yield draft
            self.require_in_place()
            self.file.close()

    def _remember(self, draft: BinaryIO, rows: int) -> None:
        """Both versions, since a kill may come just before or after the one replaces the other."""
        self.require_ours()
        known = {}
        for file, count in ((self.file, self.rows), (draft, rows)):
            file.seek(0)
            known[_content(file)] = count
        self.store.is_needed = True
        self.store.note(outputs=known)


@contextmanager
def claimed(path: Path, sources: Iterable[BinaryIO]) -> Iterator[Output]:
    """Open it for this run alone. The lock is on the file itself, whatever it is called."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is a folder or a device")
    is_new, store = not path.exists(), None
    try:
        with ExitStack() as owned:
            file = owned.enter_context(path.open("a+b"))
            for source in sources:
                require_distinct(source, file)
            if not filelock.lock_descriptor(file.fileno(), blocking=False):
                raise InvalidArgumentError(f"another batch is writing {path}")
            store = owned.enter_context(closing(Store(path.resolve(), anew=is_new)))
            yield Output(path, file, store)
            if not file.closed:
                os.fsync(file.fileno())
    except BaseException as error:
        is_unused = is_new and store is not None and not store.is_needed
        if is_unused and path.exists() and not path.stat().st_size:
            path.unlink()
        if isinstance(error, sqlite3.Error):
            remedy = f". Delete {path} to start anew" * (type(error) is sqlite3.DatabaseError)
            problem = f"cannot keep results in {path}.resume: {error}{remedy}"
            raise InvalidArgumentError(problem) from None
        raise


def require_distinct(source: BinaryIO, output: BinaryIO) -> None:
    try:
        same = source.seekable() and os.path.sameopenfile(source.fileno(), output.fileno())
    except OSError:  # one of them is no file
        return
    if same and not source.isatty():
        raise InvalidArgumentError("the output is the input: name another file")


def _content(file: BinaryIO) -> str:
    digest = xxhash.xxh3_128()
    while block := file.read(2**20):
        digest.update(block)
    return digest.hexdigest()
