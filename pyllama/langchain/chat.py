"""An `LLM` behind LangChain's interface of a chat model."""

import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, Literal

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig, RunnableMap, RunnablePassthrough
from langchain_core.runnables.config import get_config_list
from langchain_core.tools import BaseTool
from pydantic import Field

from pyllama._base import checks
from pyllama.core.model.adapters import scaled
from pyllama.core.model.settings import TaskSettings
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError
from pyllama.langchain import replies, schemas, structured
from pyllama.langchain.messages import converted
from pyllama.llm.keywords import ChatOptions, RenderOptions
from pyllama.llm.llm import LLM
from pyllama.llm.options import Options
from pyllama.llm.stream import Stream
from pyllama.sources import Source
from pyllama.sources.opening import Model

ToolSource = dict[str, Any] | type | Callable[..., Any] | BaseTool
Method = Literal["json_schema", "function_calling", "json_mode"]

_METHODS = checks.Choice({name: name for name in ("json_schema", "function_calling", "json_mode")})
_SETTINGS = {*checks.keywords_of(LLM.__init__), *TaskSettings.__annotations__} - {
    *ChatOptions.__annotations__
}
_TOOL_CHOICES: dict[object, str] = {"any": "required", True: "required", False: "auto"}
# What tells LLMs apart in LangChain's cache of answers. Two on one file may have other defaults.
_IDENTITIES: "weakref.WeakKeyDictionary[LLM, str]" = weakref.WeakKeyDictionary()


class ContextOverflow(ContextFullError, ContextOverflowError):
    """Under LangChain's class too, at which its agents shorten a history."""


class ChatPyllama(BaseChatModel):
    """A LangChain chat model. Calls from any number of threads and tasks are batched together.

    It also takes `ChatOptions` for every call, such as `temperature`, and LangChain's own fields, such
    as `callbacks`. Here `cache` is LangChain's, and ours goes in `options`.

    Args:
        model: An `LLM`, or a source from which to open one.
        settings: Those of `LLM`, for a source, such as `{"n_ctx": 32768}`.
    """

    model: LLM
    """What answers. Close it to free its memory."""
    temperature: float | None = None
    """As for `LLM.chat`."""
    max_tokens: int | None = None
    """As for `LLM.chat`."""
    stop: str | list[str] | None = None
    """As for `LLM.chat`. A call's own takes its place."""
    streaming: bool = False
    """True makes `invoke` tell its callbacks of each token."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The other `ChatOptions` of every call."""

    def __init__(
        self,
        model: LLM | Source | Model,
        *,
        settings: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        names = type(self).model_fields
        fields = {name: value for name, value in keywords.items() if name in names}
        others = {name: value for name, value in keywords.items() if name not in names}
        for name in others.keys() & _SETTINGS:
            raise InvalidArgumentError(f"{name} is a setting: pass settings={{{name!r}: ...}}")
        fields["options"] = {**(fields.get("options") or {}), **others}
        usual = {name: fields.get(name) for name in ("temperature", "max_tokens", "stop")}
        own = _translated(usual | fields["options"])
        Options().updated(own, beside=[*names, "settings"])  # before the load
        fields["model"] = llm = _opened(model, settings or {})
        fields["profile"] = fields.get("profile") or {
            "max_input_tokens": llm.n_ctx,
            "tool_calling": True,
            "tool_choice": True,
            "structured_output": True,
        }
        super().__init__(**fields)

    @property
    def model_name(self) -> str:
        """The model's own name, or else its file's."""
        weights = self.model.model
        return str(weights.metadata.get("general.name") or weights.path.stem)

    def bind_tools(
        self,
        tools: Sequence[ToolSource],
        *,
        tool_choice: str | bool | dict[str, Any] | None = None,
        strict: bool | None = None,
        **options: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Give a model that may call these tools. Each call is held to its tool's schema.

        Args:
            tools: In any form that LangChain takes.
            tool_choice: As for `LLM.chat`. `"any"` and True stand for `"required"`.
            strict: True refuses a schema that cannot be enforced in full.
            **options: Other `ChatOptions`, such as `parallel_tool_calls`.
        """
        described = [schemas.tool_of(tool, strict) for tool in tools]
        if tool_choice is not None:
            options["tool_choice"] = tool_choice
        return self.bind(tools=described, **options)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Method = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **options: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Give a model whose answers are held to a schema, and are given as values.

        One that is cut short or fails validation raises LangChain's `OutputParserException`.

        Args:
            schema: A pydantic model or dataclass, for instances; a TypedDict or JSON Schema, for plain
                data; or None, for any object. One that lists its keys gets no others, unless it says so.
            method: All three hold the answer to the schema. `"json_mode"` leaves it out of the prompt.
            include_raw: Give a dict of the message as `raw`, `parsed` and `parsing_error`.
            strict: Changes nothing, since the schema always holds.
            **options: Other `ChatOptions`. If the model calls one of `tools`, the value is None.
        """
        if _METHODS("method", method) == "json_mode":
            options = {"show_schema": False, **options}
        shape = structured.shape_of(structured.ANY_OBJECT if schema is None else schema)
        parser = structured.ValueParser(shape=shape)
        traced = schema if schemas.is_traceable(schema) else shape.document
        asking = self.bind(
            schema=shape.document,
            ls_structured_output_format={"kwargs": {"method": method}, "schema": traced},
            **options,
        )
        if not include_raw:
            return asking | parser
        parsed = RunnablePassthrough.assign(
            parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
        )
        unparsed = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=asking) | parsed.with_fallbacks(
            [unparsed], exceptions_to_handle=(OutputParserException,), exception_key="parsing_error"
        )

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[AIMessage]:
        """Answer many inputs in shared steps. `max_concurrency` defaults to twice `parallel`."""
        configs = get_config_list(config, len(inputs))
        for each in configs:
            each["max_concurrency"] = each.get("max_concurrency") or 2 * self.model.parallel
        return super().batch(inputs, configs, return_exceptions=return_exceptions, **options)

    def get_token_ids(self, text: str) -> list[int]:
        """Give a text's tokens in the model's vocabulary, with none added around it."""
        if self.custom_get_token_ids:
            return self.custom_get_token_ids(text)
        return self.model.model.vocab.encode(text, add_special=False)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """Tell how many tokens the model would read, with its template's markup and the tools."""
        if not messages:
            return 0
        options = checks.part(self._options(None, {"tools": tools}), RenderOptions)
        return len(self.model.render(converted(messages), **options).tokens)

    @property
    def _llm_type(self) -> str:
        return "pyllama"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model_name": self.model_name, **self._options(None, {})}

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        identity = _IDENTITIES.setdefault(self.model, uuid.uuid4().hex)
        options = self._options(stop, kwargs)
        # By content, since a LoRA that is trained again keeps its name.
        scales = scaled("adapters", options.pop("adapters", self.model.adapters))
        adapters = sorted((each.digest, scale) for each, scale in scales.items())
        return repr((identity, adapters, sorted(options.items())))

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        own = [self.stop] if isinstance(self.stop, str) else self.stop
        return super()._get_ls_params(stop or own, **kwargs) | {"ls_provider": "pyllama"}

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        with self._answering(messages, stop, kwargs) as stream:
            return replies.result_of(stream.result(), self.model_name)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        with self._answering(messages, stop, kwargs) as stream:
            return replies.result_of(await stream.aresult(), self.model_name)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        with self._answering(messages, stop, kwargs) as stream:
            for chunk in stream:
                yield from replies.chunks_of(chunk)
            yield replies.last_chunk(stream.result(), self.model_name)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        with self._answering(messages, stop, kwargs) as stream:
            async for chunk in stream:
                for each in replies.chunks_of(chunk):
                    yield each
            yield replies.last_chunk(await stream.aresult(), self.model_name)

    @contextmanager
    def _answering(
        self, messages: list[BaseMessage], stop: list[str] | None, given: Mapping[str, Any]
    ) -> Iterator[Stream[Any]]:
        try:
            history, options = converted(messages), self._options(stop, given)
            with self.model.stream_chat(history, **options) as stream:
                yield stream
        except ContextFullError as error:
            raise ContextOverflow(str(error), error.needed, error.available) from None

    def _options(self, stop: list[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
        usual = {"temperature": self.temperature, "max_tokens": self.max_tokens, "stop": self.stop}
        own = _translated(_stated(usual) | _stated(self.options))
        call = _translated({"stop": stop, **given})
        return dict(Options(call).over(Options(own)).keywords)


def _translated(given: Mapping[str, Any]) -> dict[str, Any]:
    """From LangChain's forms of the options to those of `LLM.chat`."""
    options = _stated(given)
    options.pop("stream", None)  # LangChain chooses
    if (count := options.pop("n", 1)) != 1:
        raise UnsupportedError(f"n={count!r} is not supported: repeat the input in a batch")
    if "response_format" in options:
        options["schema"] = structured.schema_for(options.pop("response_format"))
    if "tools" in options:
        options["tools"] = list(map(schemas.tool_of, checks.items("tools", options["tools"])))
    if isinstance(choice := options.get("tool_choice"), str | bool):
        options["tool_choice"] = _TOOL_CHOICES.get(choice, choice)
    return _stated(options)


def _opened(model: LLM | Source | Model, settings: Mapping[str, Any]) -> LLM:
    if isinstance(model, LLM):
        if settings:
            raise InvalidArgumentError("the LLM is open already, so drop settings")
        return model
    llm = LLM(model, **settings)
    file = llm.model.path.stat()
    _IDENTITIES[llm] = repr((str(llm.model.path), file.st_size, file.st_mtime_ns, settings))
    return llm


def _stated(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
