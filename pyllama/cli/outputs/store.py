"""The results that an output is made from, in an SQLite file beside it. Nothing is held in memory."""

import json
import os
import pickle
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from pyllama.errors import InvalidArgumentError

Result = dict[str, Any]
Key = tuple[str, int]
"""A row's digest, and how many equal rows came before it: each has an answer of its own."""

_DAMAGED = "it is damaged"
_SEAL_BYTES = 8
_OURS = int.from_bytes(b"pyll", "big")
# With the exclusive lock, the log needs no shared memory, which a network's disk may lack.
_SETUP = f"""
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA application_id = {_OURS};
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = FAST;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -1024;
PRAGMA temp.cache_size = -256;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value BLOB);
CREATE TABLE IF NOT EXISTS results (digest TEXT, nth INTEGER, result BLOB, UNIQUE (digest, nth));
CREATE TEMP TABLE seen (digest TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE plan (entry BLOB, is_due INTEGER);
"""


class Store:
    def __init__(self, output: Path, *, anew: bool) -> None:
        self.path = output.with_name(f"{output.name}.resume")
        if self.path.exists() and not self._is_ours():
            raise InvalidArgumentError(f"{self.path} is in the way, and not pyllama's: move it")
        if anew:
            self._delete()
        self.is_needed = self.path.exists()
        """Whether it may hold what the output does not. If not, closing deletes it."""
        self.path.touch(stat.S_IMODE(output.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        self._db = _connected(self.path)

    def __len__(self) -> int:
        return int(self._one("SELECT count(*) FROM results")[0])

    def fact(self, name: str, default: Any = None) -> Any:
        if (found := self._one("SELECT value FROM facts WHERE name = ?", name)) is None:
            return default
        if (value := _unsealed(name, found[0])) is None:
            raise sqlite3.DatabaseError(_DAMAGED)
        return json.loads(value)

    def note(self, **facts: object) -> None:
        pairs = [(name, _sealed(name, json.dumps(value).encode())) for name, value in facts.items()]
        self._db.executemany("REPLACE INTO facts VALUES (?, ?)", pairs)
        self.commit()

    def key(self, digest: str) -> Key:
        """For the next row of the input."""
        [count] = self._one("SELECT count FROM seen WHERE digest = ?", digest) or [0]
        self._db.execute("REPLACE INTO seen VALUES (?, ?)", (digest, count + 1))
        return digest, count

    def rewind(self) -> None:
        """The next key is that of a first row again."""
        self._db.execute("DELETE FROM seen")

    def get(self, key: Key) -> Result | None:
        """One that is damaged counts as missing, and so is worked out again."""
        found = self._one("SELECT result FROM results WHERE digest = ? AND nth = ?", *key)
        if found is None or (stored := _unsealed(key[0], found[0])) is None:
            return None
        rest, _, vector = stored.partition(b"\n")
        result: Result = json.loads(rest)
        return result | ({"embedding": np.frombuffer(vector, "<f4")} if vector else {})

    def put(self, key: Key, result: Result) -> None:
        rest = dict(result)
        vector = rest.pop("embedding").astype("<f4").tobytes() if "embedding" in rest else b""
        stored = _sealed(key[0], json.dumps(rest).encode() + b"\n" + vector)
        self._db.execute("REPLACE INTO results VALUES (?, ?, ?)", (*key, stored))

    def plan(self, entry: object, *, is_due: bool) -> None:
        """Keep it for this run only, since a pipe can be read just once."""
        self._db.execute("INSERT INTO plan VALUES (?, ?)", (pickle.dumps(entry), is_due))

    def planned(self, *, only_due: bool) -> Iterator[tuple[Any, bool]]:
        query = "SELECT rowid, * FROM plan WHERE rowid > ? AND is_due >= ? ORDER BY 1 LIMIT 1"
        last = 0
        while found := self._one(query, last, only_due):
            last, entry, is_due = found
            yield pickle.loads(entry), bool(is_due)

    def commit(self) -> None:
        self._db.commit()

    def close(self) -> None:
        try:
            self.commit()
        finally:
            self._db.close()
        if not self.is_needed:
            self._delete()

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()

    def _is_ours(self) -> bool:
        with self.path.open("rb") as file:
            header = file.read(72)
        return not header or int.from_bytes(header[68:], "big") == _OURS

    def _delete(self) -> None:
        for suffix in ("-wal", "-journal", ""):
            Path(os.fspath(self.path) + suffix).unlink(missing_ok=True)


def _connected(path: Path) -> sqlite3.Connection:
    with ExitStack() as owned:
        owned.callback((db := sqlite3.connect(path)).close)
        try:
            db.executescript(_SETUP)
        except UnicodeDecodeError:  # SQLite's complaint quotes the damage
            raise sqlite3.DatabaseError(_DAMAGED) from None
        owned.pop_all()
    return db


def _sealed(name: str, value: bytes) -> bytes:
    """With a checksum, since SQLite keeps none."""
    return xxhash.xxh3_64_digest(name.encode() + value) + value


def _unsealed(name: str, stored: object) -> bytes | None:
    if isinstance(stored, bytes) and stored == _sealed(name, value := stored[_SEAL_BYTES:]):
        return value
    return None
