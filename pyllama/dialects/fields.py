"""What each request may hold. These lists are all that a client can pass on to the library."""

import difflib
import functools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator, with_config
from typing_extensions import NotRequired, TypedDict

from pyllama._base import checks
from pyllama.core.sampling.stages import MAX_WINDOW
from pyllama.dialects.errors import unsupported
from pyllama.llm.keywords import GenerationOptions

T = TypeVar("T")
Json = dict[str, Any]
List = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items are a million errors

MAX_CHOICES = 128
MAX_TEXTS = 2048
MAX_TOP_LOGPROBS = 20
MAX_TOKENIZED = 2**22


def _minus_one_as(meaning: int | None) -> Callable[[Any], Any]:
    return lambda value: meaning if value == -1 else value


def _without_empty(stops: Any) -> Any:
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops or None


# Clients that were written for llama-server, vLLM or Ollama say "none" and "all" in these ways.
_AS_OTHER_SERVERS_READ: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "seed"], _minus_one_as(None)),
    **dict.fromkeys(["top_k", "top_n_sigma"], _minus_one_as(0)),
    **dict.fromkeys(["penalty_last_n", "dry_penalty_last_n"], _minus_one_as(MAX_WINDOW)),
    "stop": _without_empty,
    "grammar": lambda grammar: None if grammar == "" else grammar,
}


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Fields(BaseModel):
    """A null is the same as a field that is left out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    ignored: ClassVar[tuple[str, ...]] = ()
    """Fields of OpenAI's that have no bearing on the answer."""
    refused: ClassVar[dict[str, str]] = {}
    """Those that have, each with what to do instead."""
    is_open: ClassVar[bool] = False
    """Whether the protocol gains fields so often that all but slips of the pen are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {k: v for k, v in data.items() if v is not None and k not in cls.ignored}
        known = _names(cls)
        for name in given.keys() & known & _AS_OTHER_SERVERS_READ.keys():
            if (value := _AS_OTHER_SERVERS_READ[name](given.pop(name))) is not None:
                given[name] = value
        for name in given.keys() - known:
            if name in cls.refused:
                raise unsupported(name, cls.refused[name])
            if cls.is_open and not difflib.get_close_matches(name[:100], known, 1, 0.9):
                del given[name]
                continue
            try:
                checks.reject_unknown([name[:100]], sorted(known))
            except TypeError as error:
                raise ValueError(str(error).replace("option", "field", 1)) from None
        return given


@functools.cache
def _names(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


class OpenFields(Fields):
    is_open = True


class ModelRequest(Fields):
    ignored: ClassVar[tuple[str, ...]] = ("user",)

    model: str | None = None


def _from_the_table(names: str) -> type[Fields]:
    """With the library's types. It checks their ranges itself."""
    hints = {name: get_args(GenerationOptions.__annotations__[name])[0] for name in names.split()}
    lists = {
        "choices": List[str],
        "dry_sequence_breakers": List[str],
        "stop_token_ids": List[int],
        "mirostat": int,
    }
    fields: Json = {name: (hint | None, None) for name, hint in (hints | lists).items()}
    return create_model("Extensions", __base__=Fields, **fields)


_Extensions: Any = _from_the_table(
    """ignore_eos cache priority timeout confidence regex grammar top_k min_p typical_p top_n_sigma
    xtc_probability xtc_threshold dynatemp_range dynatemp_exponent repeat_penalty penalty_last_n
    dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
    mirostat_tau mirostat_eta adaptive_target adaptive_decay min_tokens"""
)


class PassedOn(_Extensions):  # type: ignore[misc]
    """Fields that are keywords of the library, as they are. These have OpenAI's ranges."""

    max_tokens: int | None = Field(None, ge=0)
    stop: str | List[str] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    cache_salt: str | None = None


class StreamOptions(Fields):
    ignored = ("include_obfuscation",)

    include_usage: bool = False


class NamedSchema(Fields):
    ignored = ("name", "strict")

    description: str = ""
    document: Json | None = Field(None, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationRequest(ModelRequest, PassedOn):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: Json | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


@with_config(ConfigDict(strict=True, extra="allow"))
class Message(TypedDict):
    """The library checks its other fields."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | List[Json] | None]


class Function(Fields):
    name: str
    strict: bool = False
    description: str | None = None
    parameters: Json | None = None


class ToolDefinition(Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: List[ToolDefinition]


class AllowedToolChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(GenerationRequest):
    ignored = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )
    refused: ClassVar[dict[str, str]] = {
        "functions": "use tools",
        "function_call": "use tool_choice",
        "audio": "answers are text",
        "moderation": "there is no moderation model",
        "web_search_options": "this server fetches nothing",
    }

    messages: List[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: List[ToolDefinition] = []
    tool_choice: Literal["auto", "none", "required"] | ToolDefinition | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    modalities: List[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"
    # The rest are not OpenAI's.
    thinking: bool | int | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    show_schema: bool | None = None


class CompletionRequest(GenerationRequest):
    prompt: str | List[str] | List[int] | List[List[int]]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int = 1
    suffix: str | None = None


class EmbeddingRequest(ModelRequest):
    input: str | List[str] | List[int] | List[List[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    # The rest are not OpenAI's.
    input_type: Literal["query", "document"] | None = None
    truncate: bool | None = None


class TextDocument(Fields):
    text: str


class RerankRequest(ModelRequest):
    query: str
    documents: List[str | TextDocument] = Field(max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool | None = None


class TokenizeRequest(ModelRequest):
    content: str = Field(max_length=MAX_TOKENIZED)
    add_special: bool = False
    parse_special: bool = False
    with_pieces: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: List[int]
