"""What a script may hold, each brought to one form."""

from dataclasses import dataclass, replace
from typing import Any

from pyllama._base import checks
from pyllama.chat.prompt import Raw
from pyllama.errors import InvalidArgumentError
from pyllama.llm.results import Reply, ToolCall


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any


@dataclass(frozen=True)
class Line:
    """One reply of a script."""

    answer: Any = ""
    """A text, or JSON data."""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    error: BaseException | None = None
    is_cut: bool = False
    """Whether it ends as at `max_tokens`."""


def call(name: str, /, **arguments: object) -> Call:
    """A call of a tool, as a reply of a script or as a part of `reply`."""
    return Call(checks.text("name", name), _data(arguments))


def reply(*parts: object, reasoning: str = "") -> Line:
    """A reply of a script that has several parts.

    Args:
        *parts: At most one text or value, any number of calls, and at most one exception, which is
            raised once the rest has been said.
        reasoning: What the model thinks first.
    """
    answers, calls, errors = [], [], []
    for part in parts:
        if isinstance(part, Call | ToolCall):
            calls.append(Call(part.name, part.arguments))
        elif isinstance(part, BaseException):
            errors.append(part)
        elif isinstance(part, type) and issubclass(part, BaseException):
            errors.append(part())
        else:
            answers.append(part if type(part) in (str, Raw) else _data(part))
    if len(answers) > 1 or len(errors) > 1:
        raise InvalidArgumentError("a reply has at most one text or value, and one exception")
    if answers and isinstance(answers[0], str):
        checks.utf8("a scripted text", answers[0])
    thought = checks.text("reasoning", reasoning)
    return Line(next(iter(answers), ""), thought, tuple(calls), next(iter(errors), None))


def line_of(given: object) -> Line:
    if isinstance(given, Reply):
        line = reply(given.text, *given.tool_calls, reasoning=given.reasoning)
        return replace(line, is_cut=given.finish_reason == "length")
    return given if isinstance(given, Line) else reply(given)


def _data(value: object) -> Any:
    from pydantic_core import to_jsonable_python  # slow to import

    def refuse(unknown: object) -> None:
        raise checks.invalid("a scripted value", "something that JSON can hold", unknown)

    def holds_a_part(item: object) -> bool:
        return isinstance(item, Call | ToolCall | Line | BaseException)

    if isinstance(value, list | tuple) and any(map(holds_a_part, value)):
        raise InvalidArgumentError("a list is a value: join the parts of one reply with reply(...)")
    return to_jsonable_python(value, by_alias=True, round_trip=True, fallback=refuse)
