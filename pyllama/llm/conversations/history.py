"""All that a conversation has said, and the part of it that the model sees."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from pyllama.chat.messages import Message
from pyllama.chat.prompt import Raw
from pyllama.chat.reshaping import as_parts

_INSTRUCTING = ("system", "developer")


class History(NamedTuple):
    messages: list[Message]
    shown_from: int = 0
    """Of the messages before this one, only instructions are in the prompt."""
    is_private: bool = False
    """Whether any turn was kept out of the cache."""
    context: str = ""
    """What the model sees before the user's last message, until there is another."""

    @property
    def turns(self) -> list[int]:
        """Where each starts. Only the messages tell, so that stored ones have the same turns."""
        return [at for at, message in enumerate(self.messages) if message["role"] == "user"]

    @property
    def opening(self) -> list[Message]:
        """The system message with which it starts, if there is one."""
        return [message for message in self.messages[:1] if message["role"] in _INSTRUCTING]

    def shown(self) -> list[Message]:
        messages = self.messages.copy()
        for at in self.turns[-1:] if self.context else ():
            messages[at] = _after(self.context, messages[at])
        earlier, later = messages[: self.shown_from], messages[self.shown_from :]
        return [m for m in earlier if m["role"] in _INSTRUCTING] + later

    def extended(self, more: list[Message]) -> "History":
        context = "" if any(message["role"] == "user" for message in more) else self.context
        return self._replace(messages=self.messages + more, context=context)

    def until(self, stop: int) -> "History":
        """If no turn that was shown is left, those that were dropped may fit again."""
        kept = self._replace(messages=self.messages[:stop])
        return kept._replace(
            shown_from=self.shown_from if self.shown_from < stop else 0,
            context=self.context if kept.turns == self.turns else "",
        )

    def opened_by(self, opening: list[Message]) -> "History":
        messages = opening + self.messages[len(self.opening) :]
        moved = len(messages) - len(self.messages)
        return self._replace(
            messages=messages, shown_from=self.shown_from and self.shown_from + moved
        )

    def within(self, room: int, length: Callable[[list[Message]], float]) -> "History":
        """Drop whole turns, oldest first, so that a call never parts from its result."""
        now = length(self.shown())
        has_shrunk = self.shown_from and now <= room // 2  # so that dropped turns may return
        first = 0 if has_shrunk else self.shown_from
        turns = [self._replace(shown_from=at) for at in self.turns if at >= first]
        if not turns or (now <= room and not has_shrunk):
            return self
        # All that is left has to be read again, so room is made for a few turns more.
        index = bisect.bisect_left(turns, True, key=lambda h: length(h.shown()) <= room * 3 // 4)
        return turns[min(index, len(turns) - 1)]


def _after(context: str, message: Message) -> Message:
    content = message["content"]
    if isinstance(content, str) and not isinstance(content, Raw):  # which would lose its kind
        return {**message, "content": f"{context}\n\n{content}"}
    return {**message, "content": [*as_parts(f"{context}\n"), *as_parts(content)]}
