"""Puts rows through an encoder, a group at a time."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator

from pyllama.cli.outputs.store import Result
from pyllama.cli.outputs.work import Answered, Work, digest
from pyllama.cli.tables.rows import Row
from pyllama.core.model.model import loaded
from pyllama.encoders.task import EncoderTask
from pyllama.errors import ContextFullError, InvalidArgumentError

LIMIT = "limit"
"""The key under which a result notes where its text would have been cut."""

_GROUP = 512  # texts at a time: enough to pack well, and memory does not grow with the input
_ITEM = re.compile(r"^(?:texts|documents)\[(\d+)\]")
_FRAMING = 8  # special tokens, at most


class Encoding(Work):
    def __init__(
        self,
        encoder: EncoderTask,
        read: Callable[[list[str]], list[Result]],
        flags: list[object],
        prefix: str = "",
        *,
        truncate: bool,
    ) -> None:
        """`prefix` is what is read with each text: a prompt or a query."""
        self._encoder, self._read, self._flags, self._prefix = encoder, read, flags, prefix
        self._limit = encoder.max_tokens if truncate else encoder.n_ctx

    @functools.cached_property
    def settings(self) -> str:
        weights = loaded(self._encoder.model).files.digest
        return digest(json.dumps([weights, self._flags, self._prefix]))

    def asked(self, row: Row) -> str:
        return row.spelling

    def still_holds(self, row: Row, result: Result) -> bool:
        """A text has no more tokens than bytes, so a short one was cut by neither limit."""
        size = len((self._prefix + row.spelling).encode(errors="replace")) + _FRAMING
        return bool(result[LIMIT] == self._limit or size <= min(result[LIMIT], self._limit))

    def answers(self, rows: Iterable[Row]) -> Iterator[list[Answered]]:
        rows = iter(rows)
        while group := list(itertools.islice(rows, _GROUP)):
            results = self._results(group)
            yield [(row, {**r, LIMIT: self._limit}) for row, r in zip(group, results, strict=True)]

    def _results(self, group: list[Row]) -> list[Result]:
        try:
            return self._read([row.spelling for row in group])
        except (ContextFullError, InvalidArgumentError) as error:
            # The library blames a place in a list, and the user knows a line.
            message = _ITEM.sub(lambda match: group[int(match[1])].place, str(error))
            raise InvalidArgumentError(message) from None
