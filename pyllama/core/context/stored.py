"""The container of files that users keep. docs/stored-files.md describes it."""

import hashlib
import json
import os
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pyllama._base import atomic, checks
from pyllama.errors import StateError

VERSION = 1
_MAGIC = b"PYLLAMA\x1a"
_PREAMBLE = struct.Struct("<8sI32s")  # magic, version, SHA-256 of all that follows
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Contents:
    kind: str
    fingerprints: tuple[str, str]
    sections: dict[str, "memoryview"]


def encoded(contents: Contents) -> list["memoryview"]:
    """The file's bytes, in parts, so that no section is copied."""
    header = json.dumps(
        {
            "kind": contents.kind,
            "model": contents.fingerprints[0],
            "layout": contents.fingerprints[1],
            "sections": [[name, data.nbytes] for name, data in contents.sections.items()],
        }
    ).encode()
    parts = [memoryview(_LENGTH.pack(len(header)) + header), *contents.sections.values()]
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return [memoryview(_PREAMBLE.pack(_MAGIC, VERSION, checksum.digest())), *parts]


def write(path: str | os.PathLike[str], contents: Contents, *, private: bool = False) -> None:
    target = Path(os.path.realpath(checks.path("path", path)))  # through a link, not over it
    try:
        with atomic.replacing(target, StateError) as draft, draft.open("wb") as file:
            if private:
                draft.chmod(0o600)
            file.writelines(encoded(contents))
    except OSError as error:
        raise StateError(f"cannot write {target}: {error.strerror}") from error


def read(path: str | os.PathLike[str], kind: str) -> Contents:
    source = checks.path("path", path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):  # reading a pipe would block
            raise StateError(f"{source} is not a regular file")
        with source.open("rb") as file:
            return read_from(file, str(source), kind)
    except OSError as error:
        raise StateError(f"cannot read {source}: {error.strerror}") from error


def read_from(file: IO[bytes], name: str, kind: str) -> Contents:
    """To the file's end. The errors of reading it are the caller's to handle."""
    body = _verified_body(file, name, kind)
    try:
        contents = _parse(body)
    except (ValueError, KeyError, TypeError, RecursionError, struct.error) as error:
        raise StateError(f"{name} has a damaged header: {error!r}") from None
    if contents.kind != kind:
        raise StateError(f"{name} holds a {contents.kind}, not a {kind}")
    return contents


def first_section(path: Path, limit: int) -> bytes:
    """Without reading the rest, and so unverified. It raises OSError or ValueError."""
    with path.open("rb") as file:
        file.seek(_PREAMBLE.size)
        header = file.read(min(int.from_bytes(file.read(_LENGTH.size), "little"), limit))
        try:
            return file.read(min(max(json.loads(header)["sections"][0][1], 0), limit))
        except (LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} has a damaged header") from error


def _verified_body(file: IO[bytes], name: str, kind: str) -> "memoryview":
    preamble = b""
    while len(preamble) < _PREAMBLE.size and (more := file.read(_PREAMBLE.size - len(preamble))):
        preamble += more  # an unbuffered file may give only a part
    if not _MAGIC.startswith(preamble[: len(_MAGIC)]):
        raise StateError(f"{name} is not a pyllama {kind} file")
    if len(preamble) < _PREAMBLE.size:
        raise StateError(f"{name} is empty or cut short")
    _, version, checksum = _PREAMBLE.unpack(preamble)
    if not 1 <= version <= VERSION:
        raise StateError(
            f"{name} has format version {version}, and this release reads up to {VERSION}: "
            "it is damaged, or needs a newer pyllama"
        )
    body = file.read()
    if hashlib.sha256(body).digest() != checksum:
        raise StateError(f"{name} is damaged or cut short: its checksum does not match")
    return memoryview(body)


def _parse(body: "memoryview") -> Contents:
    offset = _LENGTH.size + _LENGTH.unpack_from(body)[0]
    header = json.loads(bytes(body[_LENGTH.size : offset]))
    sections = {}
    for name, length in header["sections"]:
        sections[name] = body[offset : offset + length]
        offset += length
    if offset != len(body):
        raise ValueError(f"the sections end at byte {offset} of {len(body)}")
    return Contents(header["kind"], (header["model"], header["layout"]), sections)
