"""What an item of `LLM.map`, or a line of a batch, asks for."""

import math
from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyllama._base import checks
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Messages
from pyllama.chat.prompt import PromptLike
from pyllama.chat.templates import require_no_file
from pyllama.errors import InvalidArgumentError
from pyllama.llm.keywords import ChatOptions, CompleteOptions
from pyllama.llm.options import Options

Item = Messages | PromptLike | Mapping[str, Any]

_BESIDE = ("complete", "system", "return_exceptions")


@dataclass(frozen=True)
class Defaults:
    """What holds for every item."""

    complete: bool
    system: str | None
    options: Options

    @classmethod
    def of(cls, complete: bool, system: str | None, options: Mapping[str, object]) -> "Defaults":
        complete = checks.boolean("complete", complete)
        if complete and system is not None:
            raise InvalidArgumentError("system needs a chat template, so not complete=True")
        system = None if system is None else checks.text("system", system)
        return cls(complete, system, Options().updated(options, _table(complete), _BESIDE))

    def request(self, item: Any) -> tuple[Any, Options]:
        """The prompt or the messages, and their options."""
        said, options = self._split(item) if isinstance(item, Mapping) else (item, self.options)
        if self.system is None:
            return said, options
        if isinstance(said, str) or not _has_dicts(said := _listed(said)):
            said = chat_messages.copied(said)
        if str(said[0].get("role")).lower() in ("system", "developer"):
            return said, options
        return [{"role": "system", "content": self.system}, *said], options

    def _split(self, fields: Mapping[str, Any]) -> tuple[Any, Options]:
        given = [name for name, value in fields.items() if not _is_gap(value)]
        own = {str(name): _whole(fields[name]) for name in given if name != "id"}
        prompt, messages = own.pop("prompt", None), own.pop("messages", None)
        if (prompt is None) == (messages is None):
            has = ", ".join(map(str, given)) or "nothing"
            raise InvalidArgumentError(f"it needs one of 'prompt' and 'messages', and has {has}")
        if self.complete and prompt is None:
            raise InvalidArgumentError("a completion needs 'prompt', not 'messages'")
        if not self.complete and prompt is not None and not isinstance(prompt, list | str):
            raise checks.invalid("prompt", "a str", prompt)
        if isinstance(biases := own.get("logit_bias"), dict):  # JSON's keys are always strings
            own["logit_bias"] = {_token(key): bias for key, bias in biases.items()}
        require_no_file(own)
        try:
            options = self.options.updated(own, _table(self.complete))
        except TypeError as error:  # an unknown field is a fault of the data, not of the program
            raise InvalidArgumentError(str(error)) from None
        return messages if prompt is None else prompt, options


def require_many(prompts: object, *, may_be_async: bool) -> None:
    """A str, a dict and a data frame are iterable too, but not by their prompts."""
    is_one = isinstance(prompts, str | bytes | Mapping) or hasattr(prompts, "columns")
    if is_one or not isinstance(prompts, Iterable | AsyncIterable if may_be_async else Iterable):
        raise checks.invalid("prompts", "an iterable of prompts, such as a list", prompts)


def _table(complete: bool) -> type:
    return CompleteOptions if complete else ChatOptions


def _listed(messages: object) -> list[Any]:
    return checks.items("messages", messages, "a str or a list of message dicts")


def _has_dicts(messages: list[Any]) -> bool:
    return bool(messages) and isinstance(messages[0], Mapping)


def _is_gap(value: object) -> bool:
    """pandas fills one with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _whole(value: Any) -> Any:
    """A table's column of counts is exported as floats if it has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key
