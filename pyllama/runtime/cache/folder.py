"""A bounded folder of cache entries, which processes share. What cannot be read is only a miss.

A file's name comes from its key and its tokens, and it appears whole. So there is no lock, and no
index but the files' own first sections.
"""

import hashlib
import logging
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama._base import atomic
from pyllama.core.context import stored
from pyllama.core.context.sequence import Checkpoint
from pyllama.core.context.state import has_stray_position
from pyllama.core.context.traits import Traits
from pyllama.errors import StateError
from pyllama.runtime.cache.entry import Entry, Key, is_worth_copying, reach

LEAST_TOKENS = 64
"""Fewer are not worth a file, nor a look for one."""

_log = logging.getLogger("pyllama")
_KIND = "cache entry 1"
_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.prompt")
_LARGEST_OUTLINE = 2**26

Numbers = NDArray[np.int64]


class _Outline(NamedTuple):
    n_prompt: int
    checkpoints: list[int]
    tokens: Numbers

    def packed(self) -> "memoryview":
        head = np.array([self.n_prompt, len(self.checkpoints), *self.checkpoints])
        return np.concatenate([head, self.tokens]).astype("<i8").data

    @classmethod
    def unpacked(cls, data: "bytes | memoryview") -> "_Outline":
        n_prompt, count = (numbers := np.frombuffer(data, "<i8"))[:2].tolist()
        return cls(n_prompt, numbers[2:][:count].tolist(), numbers[2:][count:])

    def shared(self, tokens: Numbers) -> int:
        length = min(len(tokens), len(self.tokens))
        differences = np.flatnonzero(tokens[:length] != self.tokens[:length])
        return int(differences[0]) if len(differences) else length


class Folder:
    def __init__(
        self, path: Path, budget: int, fingerprints: tuple[str, str], traits: Traits
    ) -> None:
        self.budget = budget
        self._path, self._fingerprints, self._traits = path, fingerprints, traits
        self._outlines: dict[str, _Outline] = {}  # replaced whole, since threads share it

    def known(self, key: Key, tokens: list[int]) -> int:
        """How many of the tokens it held when it was last looked at. This does no I/O."""
        numbers = _numbers(tokens)
        return max((each.shared(numbers) for each in self._outlines_of(key).values()), default=0)

    def find(self, key: Key, tokens: list[int], at_hand: int) -> Entry | None:
        """The one that gives the most of `tokens`, if that is well over what is `at_hand`."""
        self._look(key)
        numbers, found = _numbers(tokens), []
        for name, outline in self._outlines_of(key).items():
            length = len(outline.tokens)
            usable = reach(self._traits, length, outline.checkpoints, outline.shared(numbers))
            if is_worth_copying(usable - at_hand, length):
                found.append((-usable, length, name))
        for *_, name in sorted(found):
            try:
                return self._read(name, key, tokens)
            except (StateError, OSError, KeyError, ValueError):
                self._delete(name)
        return None

    def put(self, entry: Entry) -> None:
        positions = [checkpoint.position for checkpoint in entry.checkpoints]
        outline = _Outline(entry.n_prompt, positions, _numbers(entry.tokens))
        sections = {"outline": outline.packed(), "blob": entry.blob.data}
        sections |= {str(each.position): each.blob.data for each in entry.checkpoints}
        name = self._name(entry.key, outline)
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            contents = stored.Contents(_KIND, (self._fingerprints[0], name), sections)
            stored.write(self._path / name, contents, private=True)
        except (StateError, OSError) as error:
            _log.warning("cache_dir did not take a prompt: %s", error)
            return
        for other, older in self._outlines_of(entry.key).items():
            kept = reach(self._traits, len(entry.tokens), positions, older.shared(outline.tokens))
            if other != name and kept > max(older.n_prompt - LEAST_TOKENS, len(older.tokens) // 2):
                self._delete(other)
        self._outlines = {**self._outlines, name: outline}
        self._trim()

    def clear(self) -> None:
        """Every model's, since the same prompts may have been read with other settings."""
        try:
            for name in self._files():
                (self._path / name).unlink(missing_ok=True)
        except OSError as error:
            raise StateError(f"cannot empty {self._path}: {error.strerror}") from error
        atomic.sweep(self._path)
        self._outlines = {}

    def _read(self, name: str, key: Key, tokens: list[int]) -> Entry:
        contents = stored.read(self._path / name, _KIND)
        outline = _Outline.unpacked((sections := contents.sections)["outline"])
        blob = np.frombuffer(sections["blob"], np.uint8)
        checkpoints = [
            Checkpoint(position, np.frombuffer(sections[str(position)], np.uint8).copy())
            for position in outline.checkpoints
        ]
        parts = [(len(outline.tokens), blob), *checkpoints]
        if contents.fingerprints[1] != name or any(has_stray_position(b, n) for n, b in parts):
            raise ValueError("it is not what its name says")
        with suppress(OSError):
            os.utime(self._path / name)
        shared = outline.shared(_numbers(tokens))
        whole = tokens[:shared] + outline.tokens[shared:].tolist()
        return Entry(key, whole, outline.n_prompt, blob, checkpoints)

    def _look(self, key: Key) -> None:
        files, prefix = self._files(), self._prefix(key)
        outlines = {name: each for name, each in self._outlines.items() if name in files}
        for name in files.keys() - outlines.keys():
            with suppress(OSError, ValueError):
                if name.startswith(prefix):
                    first = stored.first_section(self._path / name, _LARGEST_OUTLINE)
                    outlines[name] = _Outline.unpacked(first)
        self._outlines = outlines

    def _trim(self) -> None:
        size = 0
        for name, file in sorted(self._files().items(), key=lambda item: -item[1].st_mtime_ns):
            if (size := size + file.st_size) > self.budget:
                self._delete(name)

    def _delete(self, name: str) -> None:
        with suppress(OSError):  # on Windows, while another process is reading it
            (self._path / name).unlink()
        self._outlines = {other: each for other, each in self._outlines.items() if other != name}

    def _files(self) -> dict[str, os.stat_result]:
        """Another user could have written anything into theirs."""
        files = {}
        with suppress(OSError):
            for path in (path for path in self._path.iterdir() if _NAME.fullmatch(path.name)):
                with suppress(OSError):
                    status = path.lstat()
                    is_ours = sys.platform == "win32" or status.st_uid == os.geteuid()
                    if is_ours and stat.S_ISREG(status.st_mode):
                        files[path.name] = status
        return files

    def _outlines_of(self, key: Key) -> dict[str, _Outline]:
        prefix = self._prefix(key)
        return {name: each for name, each in self._outlines.items() if name.startswith(prefix)}

    def _name(self, key: Key, outline: _Outline) -> str:
        return f"{self._prefix(key)}{hashlib.sha256(outline.tokens.data).hexdigest()[:32]}.prompt"

    def _prefix(self, key: Key) -> str:
        return hashlib.sha256(ascii((self._fingerprints, *key)).encode()).hexdigest()[:32] + "-"


def _numbers(tokens: list[int]) -> Numbers:
    """Those that stand for media are too long for a word, and are folded into 61 bits."""
    return np.fromiter(map(hash, tokens), np.int64, len(tokens))
