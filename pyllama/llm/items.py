"""What an item of `LLM.map`, or a line of a batch, asks for."""

from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyllama._base import checks
from pyllama._base.gaps import is_gap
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
        own = Options().updated(options, _table(complete), _BESIDE)
        return cls(complete, _system(system, complete), own)

    def request(self, item: Any) -> tuple[Any, Options]:
        """The prompt or the messages, and their options."""
        fields = _fields_of(item)
        said, system, options = (
            (item, self.system, self.options) if fields is None else self._split(fields)
        )
        return said if system is None else _opened_by(system, said), options

    def _split(self, fields: Mapping[str, Any]) -> tuple[Any, str | None, Options]:
        given = [name for name, value in fields.items() if not is_gap(value)]
        own = {str(name): _whole(fields[name]) for name in given if name != "id"}
        prompt, messages = own.pop("prompt", None), own.pop("messages", None)
        system = _system(own.pop("system", self.system), self.complete)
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
        return messages if prompt is None else prompt, system, options


def require_many(prompts: object, *, may_be_async: bool) -> None:
    """A str, a dict and a data frame are iterable too, but not by their prompts."""
    is_one = isinstance(prompts, str | bytes | Mapping) or hasattr(prompts, "columns")
    is_iterable = isinstance(prompts, Iterable) or hasattr(prompts, "__getitem__")
    if is_one or not (is_iterable or (may_be_async and isinstance(prompts, AsyncIterable))):
        raise checks.invalid("prompts", "an iterable of prompts, such as a list", prompts)


def _table(complete: bool) -> type:
    return CompleteOptions if complete else ChatOptions


def _system(given: object, complete: bool) -> str | None:
    if complete and given is not None:
        raise InvalidArgumentError("system needs a chat template, so not complete=True")
    return None if given is None else checks.text("system", given)


def _opened_by(system: str, said: Any) -> list[Any]:
    if not isinstance(said, str):
        said = checks.items("messages", said, "a str or a list of message dicts")
    is_history = said and isinstance(said[0], Mapping)
    messages: list[Any] = said if is_history else chat_messages.copied(said)
    has_its_own = str(messages[0].get("role")).lower() in ("system", "developer")
    return messages if has_its_own else [{"role": "system", "content": system}, *messages]


def _fields_of(item: Any) -> Mapping[str, Any] | None:
    """A row of pandas or of a database iterates over its cells, which are not a prompt's parts."""
    if hasattr(item, "_asdict"):
        item = item._asdict()
    return dict(item) if hasattr(item, "keys") else None


def _whole(value: Any) -> Any:
    """A table's column of counts is exported as floats if it has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key
