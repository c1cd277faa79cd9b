"""A grammar that waits for a word, a pattern or a token.

The engine can do this too, but with std::regex, in which a user's pattern could overflow the stack.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from pyllama._base import checks
from pyllama.core.native.engine import Floats
from pyllama.core.text.grammar import Reach
from pyllama.core.text.vocab import Vocab
from pyllama.runtime.constraints.base import Constraint

Trigger = str | int | re.Pattern[str]


def trigger_list(name: str, value: Any) -> tuple[Trigger, ...]:
    wanted = "a word, a compiled pattern or a token id"
    lone = isinstance(value, str | int | re.Pattern)
    triggers = [value] if lone else checks.items(name, value, f"{wanted}, or a list of them")
    for trigger in triggers:
        if not isinstance(trigger, str | re.Pattern):
            checks.integer(f"a token in {name}", trigger)
        elif not checks.text(name, getattr(trigger, "pattern", trigger)):
            raise checks.invalid(f"each of {name}", wanted, trigger)
    return tuple(triggers)


class Triggered(Constraint):
    """Allows anything until a trigger comes. `inner` then reads from where that began."""

    def __init__(
        self,
        inner: Constraint,
        triggers: Sequence[Trigger],
        vocab: Vocab,
        encode: Callable[[str], list[int]],
        takes: Callable[[list[int]], bool] = lambda tokens: True,
    ) -> None:
        """It goes on waiting after a trigger whose tokens `takes` refuses."""
        ids = [t for t in triggers if not isinstance(t, str | re.Pattern)]
        self._trigger_tokens = set(checks.token_ids("grammar_triggers", ids, len(vocab)))
        self._words = [t.encode() for t in triggers if isinstance(t, str)]
        self._patterns = [t for t in triggers if isinstance(t, re.Pattern)]
        self._inner, self._current = inner, Constraint()
        self._vocab = vocab
        self._encode, self._takes = encode, takes
        self._output, self._earliest = bytearray(), 0
        self._starts: list[tuple[int, int]] = []
        """Each token so far, after its offset in the output."""

    def mask(self, logits: Floats, reach: Reach) -> None:
        self._current.mask(logits, reach)

    def allows(self, token: int) -> bool:
        return self._current.allows(token)

    def forced(self) -> Sequence[int]:
        return self._current.forced()

    @property
    def finished(self) -> bool:
        return self._current.finished

    def accept(self, token: int) -> None:
        if self._current is self._inner:
            self._inner.accept(token)
            return
        seen = len(self._output)
        self._starts.append((seen, token))
        self._output += self._vocab.piece(token, special=True)
        found = [self._output.find(word, max(seen - len(word), 0)) for word in self._words]
        found += [*map(self._search, self._patterns), seen if token in self._trigger_tokens else -1]
        if offsets := [offset for offset in found if offset >= self._earliest]:
            self._begin(min(offsets))

    def _search(self, pattern: re.Pattern[str]) -> int:
        """As in llama.cpp, the grammar starts at the first group that holds anything."""
        text = self._output.decode(errors="surrogateescape")
        skipped = len(self._output[: self._earliest].decode(errors="surrogateescape"))
        if not (match := pattern.search(text, skipped)):
            return -1
        group = next((index for index, held in enumerate(match.groups(), 1) if held), 0)
        return len(text[: match.start(group)].encode(errors="surrogateescape"))

    def _begin(self, offset: int) -> None:
        whole = [(start, token) for start, token in self._starts if start >= offset]
        partial = self._output[offset : whole[0][0] if whole else None]
        tokens = [*self._encode(partial.decode(errors="replace")), *(token for _, token in whole)]
        self._earliest = offset + 1
        if self._takes(tokens):
            self._current = self._inner
            for token in tokens:
                self._inner.accept(token)
