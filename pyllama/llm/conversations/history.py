"""All that a conversation has said, and the part of it that the model sees."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from pyllama.chat.messages import Message


class History(NamedTuple):
    messages: list[Message]
    shown_from: int = 0
    """Of the messages before this one, only instructions are in the prompt."""
    is_private: bool = False
    """Whether any turn was kept out of the cache."""

    def shown(self) -> list[Message]:
        earlier, later = self.messages[: self.shown_from], self.messages[self.shown_from :]
        return [m for m in earlier if m["role"] in ("system", "developer")] + later

    def extended(self, more: list[Message]) -> "History":
        return self._replace(messages=self.messages + more)

    def within(self, room: int, length: Callable[[list[Message]], float]) -> "History":
        """Drop whole turns, oldest first, so that a call never parts from its result."""
        places = range(self.shown_from, len(self.messages))
        turns = [
            self._replace(shown_from=at) for at in places if self.messages[at]["role"] == "user"
        ]
        if not turns or length(self.shown()) <= room:
            return self
        # All that is left has to be read again, so room is made for a few turns more.
        index = bisect.bisect_left(turns, True, key=lambda h: length(h.shown()) <= room * 3 // 4)
        return turns[min(index, len(turns) - 1)]
