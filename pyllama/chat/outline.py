"""A history with a known word in place of each text, so that what a template drops can be seen."""

import json
import re
from typing import Any

from pyllama.chat.messages import Message

_WORD = re.compile(r"word\d+x")
_PRINTED_PART = re.compile(r"""text\\?["']: ?\\?["']word\d+x""")


class Outline:
    def __init__(self, messages: list[Message]) -> None:
        self._places: dict[str, int] = {}
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]

    def first_lost(self, rendered: str) -> int | None:
        """The index of a message that is not all there, or is printed as data."""
        shown = set(_WORD.findall(_PRINTED_PART.sub("", rendered)))
        return next((index for word, index in self._places.items() if word not in shown), None)

    def _message(self, index: int, message: Message) -> Message:
        outlined = {**message, "content": self._stand_in(index, message["content"])}
        if message.get("reasoning_content"):  # which templates drop on purpose
            outlined["reasoning_content"] = "Hmm"
        if calls := message.get("tool_calls"):
            outlined["tool_calls"] = [
                {**call, "function": self._function(index, call["function"])} for call in calls
            ]
        return outlined

    def _function(self, index: int, function: Message) -> Message:
        arguments: Message = {"a": self._word(index)}
        if any(isinstance(v, dict | list) for v in json.loads(function["arguments"]).values()):
            arguments["b"] = [{"c": self._word(index)}]
        return {**function, "arguments": json.dumps(arguments)}

    def _stand_in(self, index: int, content: Any) -> Any:
        if isinstance(content, list):
            return [{**part, "text": self._stand_in(index, part["text"])} for part in content]
        return content and self._word(index)

    def _word(self, index: int) -> str:
        self._places[word := f"word{len(self._places)}x"] = index
        return word
