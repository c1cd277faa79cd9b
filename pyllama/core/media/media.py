"""What images, sounds and videos have in common."""

from __future__ import annotations

import hashlib
import io
import os
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from pyllama._base import checks
from pyllama.errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self

File = str | os.PathLike[str] | bytes


class Media:
    """An `Image`, an `Audio` or a `Video`."""

    digest: str
    """A hash of its content."""

    def _settle(self, array: NDArray[Any], *labels: object) -> None:
        array.flags.writeable = False
        digest = hashlib.sha256(repr((array.shape, *labels)).encode())
        digest.update(array.data)
        self.digest = digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Media) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def readable(what: str, source: Any) -> io.BytesIO | str:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str) and "://" in source:
        raise InvalidArgumentError(f"pyllama fetches no URL: download {what} and pass its bytes")
    if not os.path.isfile(path := checks.path(what, source)):  # noqa: PTH113  Path's may raise
        raise InvalidArgumentError(f"{what} cannot be read: there is no file {path}")
    return str(path)
