"""The files of a model's weights: what they hold, and whether they still do."""

import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

import xxhash

from pyllama._base import folders
from pyllama.capi import _native
from pyllama.errors import ModelError

_CHUNK_BYTES = 2**22
_seeking = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forget_steps)


class WeightFiles:
    """Holds them open, so that a file which is only renamed, deleted or replaced goes on serving."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = sorted(set(paths))
        self._lock = threading.Lock()
        self.are_lost = False
        with ExitStack() as opened:
            try:
                self._files = [opened.enter_context(FileIO(path)) for path in self._paths]
                self._stamps = self._read_stamps()
                self.digest = "+".join(map(_remembered_digest, self._files))
            except OSError as error:
                raise ModelError(f"cannot read {self._paths[0]}: {error.strerror}") from error
            self.close = opened.pop_all().close
        weakref.finalize(self, self.close).atexit = False  # a forked child may never free its model

    @property
    def are_untouched(self) -> bool:
        """Whether `have_changed` would say no without reading them."""
        return not self.are_lost and self._read_stamps() == self._stamps

    def have_changed(self) -> bool:
        """Once true, it stays so. A file that was only touched is read again, and passes."""
        if not self.are_lost and self._read_stamps() != self._stamps:
            with self._lock:
                if not self.are_lost and (stamps := self._read_stamps()) != self._stamps:
                    self.are_lost = not self._hold_the_same(stamps)
                    self._stamps = stamps
        return self.are_lost

    def change(self) -> ModelError:
        return ModelError(f"{self._paths[0]} has changed since it was loaded: load it again")

    def are_at_their_paths(self) -> bool:
        """Whether opening the paths again would give these weights."""
        with suppress(OSError):
            pairs = zip(self._paths, self._files, strict=True)
            if all(os.path.samestat(path.stat(), os.fstat(file.fileno())) for path, file in pairs):
                return not self.have_changed()
        return False

    def _read_stamps(self) -> list[tuple[int, int]]:
        return [_native.file_stamp(file.fileno()) for file in self._files]

    def _hold_the_same(self, stamps: list[tuple[int, int]]) -> bool:
        with suppress(OSError):
            if [size for size, _ in stamps] == [size for size, _ in self._stamps]:
                return "+".join(map(_digest, self._files)) == self.digest
        return False


def digest_of(path: Path) -> str:
    files = WeightFiles([path])
    files.close()
    return files.digest


def _remembered_digest(file: FileIO) -> str:
    status = os.fstat(file.fileno())
    identity = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    name = hashlib.sha256(ascii((os.path.realpath(file.name), identity)).encode()).hexdigest()
    record = folders.folder("digests") / name[:32]
    with suppress(OSError, UnicodeError):
        if len(known := record.read_text("ascii")) == 32:  # or a kill has torn it
            return known
    digest = _digest(file)
    with suppress(OSError):  # with a read-only home folder, the file is simply read every time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(digest, "ascii")
    return digest


def _digest(file: FileIO) -> str:
    """It tells accidents apart, not forgeries, and is as quick as the disk."""
    digest, offset = xxhash.xxh3_128(), 0
    while chunk := read_at(file, offset, _CHUNK_BYTES):
        digest.update(chunk)
        offset += len(chunk)
    return digest.hexdigest()


def read_at(file: FileIO, offset: int, size: int) -> bytes:
    if sys.platform != "win32":  # a forked child shares the file's position
        return os.pread(file.fileno(), size, offset)
    with _seeking:
        file.seek(offset)
        return file.read(size)
