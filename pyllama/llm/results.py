"""What an LLM gives back."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, cast

from pyllama.chat.parsing import ToolCallDelta
from pyllama.errors import OutputError
from pyllama.runtime.channel import Reason

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Value = TypeVar("Value", default=Any)
else:
    from typing import TypeVar

    Value = TypeVar("Value")

T = TypeVar("T")


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model's raw logits, and the likeliest in its place."""

    token: int
    """Its id."""
    logprob: float
    """The natural logarithm, before any option or constraint."""
    top: list[tuple[int, float]]
    """Pairs of token and log-probability, the likeliest first."""


@dataclass(frozen=True)
class Usage:
    """Counts of a request's tokens."""

    prompt_tokens: int
    """With one for each row of an image or a sound."""
    cached_tokens: int
    """Those of the prompt that did not have to be read."""
    completion_tokens: int
    """Those that were generated, reasoning included."""
    drafted_tokens: int
    """Those that were guessed ahead."""
    accepted_tokens: int
    """Those of the drafted tokens that were right."""
    dropped_tokens: int = 0
    """Those that `context_shift` took out of the model's sight."""

    @property
    def total_tokens(self) -> int:
        """Those of the prompt and of the reply."""
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """In seconds. The three add up to the whole request."""

    queue: float
    """Until it had a slot."""
    prompt: float
    """From then to its first token."""
    generation: float
    """From then to its end."""

    @property
    def total(self) -> float:
        """The whole request."""
        return self.queue + self.prompt + self.generation


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. Send its result back in a message with the role `tool`."""

    id: str
    """What its result names as `tool_call_id`."""
    name: str
    """The tool's."""
    arguments: dict[str, Any]
    """Empty if what the model wrote is not a JSON object."""
    raw_arguments: str = field(repr=False)
    """The arguments as text."""
    error: str | None = None
    """Why the arguments do not fit the tool. Such a call must not be run."""


@dataclass(frozen=True)
class Chunk:
    """What is new in a stream. The chunks' fields join to the reply's, and none splits a character."""

    text: str
    """More of the answer. It may span several tokens."""
    reasoning: str
    """More of the reasoning."""
    tool_calls: list[ToolCallDelta]
    """More of the calls, not yet validated."""
    tokens: list[int]
    """The new token ids."""
    logprobs: list[Logprob] | None
    """One for each of `tokens`, or None unless they were asked for."""


# `reply.value` raises if there is none, and yet `asdict`, pandas and FastAPI must get None. They ask
# by the name that the dataclass lists, so that is an equal str which is not the same object.
_VALUE_AS_DATA = "".join(["val", "ue"])


def _listing_value_as_data(cls: type[T]) -> type[T]:
    fields = vars(cls)["__dataclass_fields__"]
    fields["value"].name = _VALUE_AS_DATA
    cls.__dataclass_fields__ = {each.name: each for each in fields.values()}  # type: ignore[attr-defined]
    return cls


@_listing_value_as_data
@dataclass(frozen=True)
class Reply(Generic[Value]):
    """A whole answer. `str(reply)` is its text.

    It is a dataclass, so FastAPI, pandas and `dataclasses.asdict` take it as it is. To make one for a
    test, give its fields by name. Only `text` is needed.

    Example:
        ```python
        assert pl.Reply(text="7", value=7).to_dict()["value"] == 7
        ```
    """

    text: str
    """Without reasoning, calls, control tokens or a stop string."""
    finish_reason: Reason = "stop"
    """`"stop"`, `"tool_calls"`, `"cancelled"`, or `"length"` at `max_tokens` or `n_ctx`."""
    reasoning: str = field(default="", repr=False)
    """What the model thought before it answered, or an empty str."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that it made."""
    tokens: list[int] = field(default_factory=list, repr=False)
    """All that were generated, the end token aside."""
    usage: Usage = field(default=Usage(0, 0, 0, 0, 0), repr=False)
    """The counts of tokens."""
    timings: Timings = field(default=Timings(0.0, 0.0, 0.0), repr=False)
    """Where the time went."""
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    """One for each of `tokens`, or None unless they were asked for."""
    end_logprob: Logprob | None = field(default=None, repr=False)
    """That of the end token or stop token, if one ended the reply."""
    stop: str | None = field(default=None, repr=False)
    """The stop string that ended it, or the spelling of one of `stop_token_ids` that is no end token."""
    confidence: dict[str, float] | None = field(default=None, repr=False)
    """With `confidence=True`, for each leaf of a whole answer, by its JSON Pointer such as `"/age"`.

    It is the probability that the model gave that value among those allowed, before any sampling
    option. An answer that is no object or list has the one key `""`.
    """
    value: Value = field(default_factory=lambda: cast(Value, None), repr=False, compare=False)
    """The validated object under `schema=`, the text under another constraint, or None.

    Reading it raises `OutputError` if there is an `error`. As data, it is then None.
    """
    error: str | None = field(default=None, repr=False)
    """Why there is no `value`: the answer was cut short, fails validation, or calls a tool.

    `text` still has what was written.
    """

    def __post_init__(self) -> None:
        if self.error is not None:
            object.__delattr__(self, "value")

    if not TYPE_CHECKING:  # or any name would pass

        def __getattr__(self, name):
            if name is _VALUE_AS_DATA:
                return None
            if name == "value":
                raise OutputError(f"the reply has no value: {self.error}")
            return object.__getattribute__(self, name)

    def to_dict(self) -> dict[str, Any]:
        """Give its fields as what JSON can hold, even where `value` is a model or has dates."""
        import pydantic  # slow to import

        data: dict[str, Any] = pydantic.TypeAdapter(Any).dump_python(asdict(self), mode="json")
        return data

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
    """The natural log-probability of a continuation, and of each of its tokens."""

    logprob: float
    """Of the whole."""
    token_logprobs: list[float]
    """Of each token."""
