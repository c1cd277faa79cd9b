"""The pinned engine: which commit, which of its files, and their digest."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from bindings import ROOT, BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PIN_FILE = ROOT / "vendor" / "llama.cpp" / "pin.toml"
COMMIT = r"[0-9a-f]{40}"


def read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))


@dataclass(frozen=True)
class Pin:
    commit: str
    version: str
    digest: str
    paths: list[str]
    default_origin: str
    origins: dict[str, dict[str, str]]

    @classmethod
    def read(cls) -> "Pin":
        return cls(**read_toml(PIN_FILE))

    @property
    def stamp(self) -> str:
        """Compiled into every library and plugin, so that one from another engine is noticed."""
        return f"llama.cpp {self.version} {self.commit[:7]} (source {self.digest[:12]})"

    def needs(self, path: PurePosixPath) -> bool:
        return any(path.is_relative_to(name) for name in self.paths)

    def files(self, tree: Path) -> Iterator[str]:
        """The files of `tree` that we use, as relative POSIX paths."""
        for name in self.paths:
            top = tree / name
            if not top.exists():
                raise BuildError(f"{tree} is not a llama.cpp tree: it has no {name}.")
            for path in (top, *top.rglob("*")):
                relative = path.relative_to(tree)
                if path.is_file() and "__pycache__" not in relative.parts:
                    yield relative.as_posix()

    def digest_of(self, tree: Path) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.files(tree)):
            digest.update(name.encode() + b"\0")
            digest.update(hashlib.sha256((tree / name).read_bytes()).digest())
        return digest.hexdigest()

    def verify(self, tree: Path, advice: str) -> None:
        found = self.digest_of(tree)
        if found != self.digest:
            raise BuildError(
                f"{tree} is not llama.cpp {self.commit[:7]}: its digest is {found}, "
                f"and pin.toml says {self.digest}. {advice}"
            )
