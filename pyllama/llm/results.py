"""What an LLM gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, NamedTuple, NoReturn, cast

from pyllama.chat.parsing import ToolCallDelta
from pyllama.errors import OutputError
from pyllama.runtime.channel import Reason

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema
    from typing_extensions import TypeVar

    Value = TypeVar("Value", default=Any)
else:
    from typing import TypeVar

    Value = TypeVar("Value")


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
    value: Value = field(default=cast(Value, None), repr=False, compare=False)
    """The validated object under `schema=`, the text under another constraint, or None.

    If there is an `error`, reading it raises `OutputError`, and `dataclasses.asdict` leaves it out.
    `to_dict` then gives None, as does a route that declares a `Reply`.
    """
    error: str | None = field(default=None, repr=False)
    """Why there is no `value`: the answer was cut short, fails validation, or calls a tool.

    `text` still has what was written.
    """

    def __post_init__(self) -> None:
        if self.error is not None and type(self) is Reply:
            object.__setattr__(self, "__class__", ReplyWithNoValue)

    def to_dict(self) -> dict[str, Any]:
        """Give its fields as what JSON can hold, even where `value` is a model or has dates."""
        import pydantic  # slow to import

        fields, dump = asdict(_readable(self)), pydantic.TypeAdapter(Any).dump_python
        return cast("dict[str, Any]", dump(fields, mode="json", by_alias=True))

    @classmethod
    def __get_pydantic_core_schema__(cls, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        """Where the type is declared, as for a FastAPI route, pydantic reads `value` of any reply."""
        from pydantic_core import core_schema

        def serialized(reply: Any, serialize: Callable[[Any], Any]) -> Any:
            return serialize(_readable(reply))

        definition: Any = handler.resolve_ref_schema(schema := handler(kind))
        definition["serialization"] = core_schema.wrap_serializer_function_ser_schema(serialized)
        return schema

    def __class_getitem__(cls, value: Any) -> Any:
        """Of a generic dataclass, pydantic finds that method only in an annotation."""
        return Annotated[super().__class_getitem__(value), cls]  # type: ignore[misc]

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


def _refuse(reply: Reply[Any]) -> NoReturn:
    raise OutputError(f"the reply has no value: {reply.error}")


@dataclass(frozen=True)
class ReplyWithNoValue(Reply):
    """What a `Reply` with an `error` is. Its `value` is no field, so `asdict` and pandas pass it by."""

    value: ClassVar[Any] = property(_refuse)  # type: ignore[misc]
    error: str | None = None  # in the repr


def _readable(reply: Reply[Any]) -> Reply[Any]:
    """With None for a value that would raise."""
    if not isinstance(reply, ReplyWithNoValue):
        return reply
    plain: Reply[Any] = object.__new__(Reply)
    vars(plain).update(vars(reply) | {"value": None})
    return plain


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
