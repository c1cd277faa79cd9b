"""What an LLM gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from pyllama.chat.parsing import ToolCallDelta
from pyllama.errors import OutputError
from pyllama.runtime.channel import Reason

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Value = TypeVar("Value", default=Any)
else:
    from typing import TypeVar

    Value = TypeVar("Value")


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model's raw logits, and the likeliest in its place."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """Pairs of token and log-probability, the likeliest first."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that did not have to be read."""
    completion_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    """Those of the drafted tokens that were right."""
    dropped_tokens: int = 0
    """Those that `context_shift` took out of the model's sight."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """In seconds. The three add up to the whole request."""

    queue: float
    prompt: float
    generation: float

    @property
    def total(self) -> float:
        return self.queue + self.prompt + self.generation


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    """Empty if what the model wrote is not a JSON object."""
    raw_arguments: str = field(repr=False)
    error: str | None = None
    """Why the arguments do not fit the tool. Such a call must not be run."""


@dataclass(frozen=True)
class Chunk:
    """What is new in a stream. The chunks' fields join to the reply's."""

    text: str
    reasoning: str
    tool_calls: list[ToolCallDelta]
    tokens: list[int]
    logprobs: list[Logprob] | None


@dataclass(frozen=True)
class Reply(Generic[Value]):
    text: str
    finish_reason: Reason
    reasoning: str = field(repr=False)
    tool_calls: list[ToolCall]
    tokens: list[int] = field(repr=False)
    """All that were generated, the end token aside."""
    usage: Usage = field(repr=False)
    timings: Timings = field(repr=False)
    logprobs: list[Logprob] | None = field(repr=False)
    end_logprob: Logprob | None = field(repr=False)
    """That of the end token, which `logprobs` leaves out."""
    stop: str | None = field(repr=False)
    """The stop string that ended it, if one did."""
    _value: Value = field(repr=False)
    _problem: str | None = field(repr=False)

    @property
    def value(self) -> Value:
        """The validated object under `schema=`, the text under another constraint, or None."""
        if self._problem is not None:
            raise OutputError(f"the reply has no value: {self._problem}")
        return self._value

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-style message, to send back with the next request."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.text or None
            message["tool_calls"] = [_as_message(call) for call in self.tool_calls]
        return message

    def __str__(self) -> str:
        return self.text


def _as_message(call: ToolCall) -> dict[str, Any]:
    arguments = call.raw_arguments if call.arguments else "{}"
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


class Score(NamedTuple):
    logprob: float
    token_logprobs: list[float]
