"""The JSON files of a safetensors model, read with errors that name the file and the key."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pyllama.errors import ModelError

T = TypeVar("T")

_LFS_POINTER = b"version https://git-lfs"
_FLOAT32_LIMIT = 2.0**127


def refuse_lfs_pointer(start: bytes, where: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{where} is a Git LFS pointer, not the file itself. Run `git lfs pull`")


def read_text(path: Path, where: str) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{where} is not UTF-8 text: {error}") from error
    refuse_lfs_pointer(text[:100].encode(), where)
    return text


def read_json(path: Path, where: str, **options: Any) -> Any:
    try:
        return json.loads(read_text(path, where), **options)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{where} is not valid JSON: {error}") from error


@dataclass(frozen=True)
class Settings:
    """A JSON object. A key that is null counts as absent."""

    values: dict[str, Any]
    where: str

    @classmethod
    def read(cls, path: Path, where: str) -> "Settings":
        values = read_json(path, where)
        if not isinstance(values, dict):
            raise ModelError(f"{where} does not hold a JSON object")
        return cls(values, where)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value, which is required unless there is a default."""
        value = self.values[key] if key in self else default
        if value is None:
            raise self.error(f"{key} is missing")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"{key} should be of type {kind.__name__}, not {value!r:.80}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if not 0 < value < 2**31:
            raise self.error(f"{key} is out of range: {value}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if not 0 < value < _FLOAT32_LIMIT:
            raise self.error(f"{key} is out of range: {value}")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), f"{self.where}: {key}")

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.where}: {problem}")
