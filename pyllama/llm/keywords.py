"""The table of a request's keywords: each one's type, check and meaning. None means the default."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, TypedDict

from pyllama._base import checks
from pyllama._base.checks import Choice, Integer, Number, boolean
from pyllama.chat.templates import TemplateLike, source_of
from pyllama.chat.tools import Tool, ToolLike, tool_list
from pyllama.core.model.adapters import Adapters, scaled
from pyllama.core.sampling import stages
from pyllama.core.sampling.picker import Function
from pyllama.core.sampling.sampler import Sampler, check_seed
from pyllama.core.sampling.stages import non_negative, probability, window
from pyllama.core.text.grammar import grammar_text
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.constraints.triggers import Trigger, trigger_list

MAX_TOP_LOGPROBS = 1000
MAX_STOPS = 256
MAX_STOP_BYTES = 1024
_SET_BY_OPTIONS = {
    "messages": "messages",
    "tools": "tools=",
    "add_generation_prompt": "add_generation_prompt=",
}


def _stops(name: str, value: Any) -> tuple[str, ...]:
    stops = checks.texts(name, value)
    if len(stops) > MAX_STOPS or any(len(stop.encode()) > MAX_STOP_BYTES for stop in stops):
        raise InvalidArgumentError(
            f"{name} takes at most {MAX_STOPS} strings, of at most {MAX_STOP_BYTES} bytes each"
        )
    return stops


def _stop_tokens(name: str, value: Any) -> tuple[int, ...]:
    if len(tokens := checks.token_ids(name, value, checks.INT32_MAX)) > MAX_STOPS:
        raise InvalidArgumentError(f"{name} takes at most {MAX_STOPS} token ids")
    return tuple(tokens)


def _bounded_text(name: str, value: Any) -> str:
    return checks.bounded(name, checks.text(name, value))


def _choices(name: str, value: Any) -> tuple[str, ...]:
    choices = checks.texts(name, checks.items(name, value, "a list of strings"))
    if not checks.bounded(name, "".join(choices)):
        raise InvalidArgumentError(f"{name} is empty")
    return choices


def _logprobs(name: str, value: Any) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return checks.integer(name, value, 0, MAX_TOP_LOGPROBS)


def _shown(name: str, value: Any) -> bool | tuple[str, ...]:
    return value if isinstance(value, bool) else checks.texts(name, value)


def _sampler(name: str, value: Any) -> Sampler | Function:
    if not (isinstance(value, Sampler) or callable(value)):
        raise checks.invalid(name, "a Sampler, or a function of logits and history", value)
    return value  # type: ignore[no-any-return]


def _tool_choice(name: str, value: Any) -> str:
    function = value.get("function") if isinstance(value, Mapping) else None  # OpenAI's form
    return checks.text(name, function.get("name") if isinstance(function, Mapping) else value)


def _thinking(name: str, value: Any) -> bool | int:
    return value if isinstance(value, bool) else checks.integer(name, value)


def _variables(name: str, value: Any) -> dict[str, object]:
    variables: dict[str, object] = checks.json_data(name, value)
    checks.instance(name, variables, dict, "a dict")
    for reserved in variables.keys() & _SET_BY_OPTIONS:
        raise InvalidArgumentError(
            f"{name} cannot set {reserved!r}: use {_SET_BY_OPTIONS[reserved]}"
        )
    return variables


def _tags(name: str, value: Any) -> tuple[str, ...]:
    if len(tags := checks.texts(name, value)) != 2:
        raise checks.invalid(name, "a pair of strs: the start and the end", value)
    return tags


def _suffix(name: str, value: Any) -> object:
    checks.utf8(name, value)
    return value  # as it is, since it may be Raw


def _template(name: str, value: Any) -> str:
    return source_of(value)


def _moment(name: str, value: Any) -> datetime:
    return checks.instance(name, value, datetime, "a datetime")


class SamplingOptions(TypedDict, total=False):
    """How each token is picked. They apply in this order, which is llama.cpp's.

    A model file's `general.sampling.*` metadata replaces the defaults of `temperature`, `top_k`,
    `top_p`, `min_p`, `repeat_penalty`, `penalty_last_n`, XTC and Mirostat. The vocabulary's
    `suppressed_tokens` are always banned.
    """

    seed: Annotated[int | None, check_seed]
    """From 0 to 2**64 - 1, and used modulo 2**32 - 1. Without one, each request draws its own."""
    sampler: Annotated[Sampler | Function | None, _sampler]
    """A `Sampler` in place of the defaults, or a function of `(logits, history)` beside them."""
    logit_bias: Annotated[Mapping[int, float] | None, stages.token_biases]
    """A number to add to the logit of each token id given. `-math.inf` bans the token."""
    repeat_penalty: Annotated[float, stages.repeat_factor]
    """Scales down the logits of recent tokens, the prompt's included: 1, which is off."""
    frequency_penalty: Annotated[float, stages.penalty]
    """Taken off a recent token's logit for each time that it came: 0."""
    presence_penalty: Annotated[float, stages.penalty]
    """Taken off a recent token's logit once: 0."""
    penalty_last_n: Annotated[int, window]
    """How many tokens are recent: 64, and at most 1,048,576. There is no -1 for the whole context."""
    dry_multiplier: Annotated[float, non_negative]
    """DRY penalises tokens that would extend a repeated run: 0, which is off."""
    dry_base: Annotated[float, Number(1, 1e6)]
    """How fast that penalty grows with the run: 1.75."""
    dry_allowed_length: Annotated[int, window]
    """The run that is free: 2."""
    dry_penalty_last_n: Annotated[int, window]
    """The window that DRY searches: 64, and at most 1,048,576."""
    dry_sequence_breakers: Annotated[Sequence[str], stages.breaker_texts]
    """Strings of up to 40 bytes that end a run: a newline, `:`, `"` and `*`."""
    top_n_sigma: Annotated[float, non_negative]
    """Keep the logits within that many standard deviations of the best: 0, which is off."""
    top_k: Annotated[int | None, Integer()]
    """Keep that many tokens: 40. 0 keeps all."""
    typical_p: Annotated[float, probability]
    """Keep those whose surprise is nearest the entropy, up to that probability: 1, which is off."""
    top_p: Annotated[float | None, probability]
    """Keep the likeliest, up to that probability: 0.95. 1 keeps all."""
    min_p: Annotated[float | None, probability]
    """Keep those at least that share as likely as the best: 0.05. 0 keeps all."""
    xtc_probability: Annotated[float, probability]
    """That often, drop all but the least likely of those above `xtc_threshold`: 0, which is off."""
    xtc_threshold: Annotated[float, probability]
    """The probability above which XTC drops tokens: 0.1."""
    temperature: Annotated[float | None, non_negative]
    """Divides the logits: 0.8. 0 picks the likeliest token."""
    dynatemp_range: Annotated[float, non_negative]
    """Move the temperature that far either way with the entropy: 0, which is off."""
    dynatemp_exponent: Annotated[float, non_negative]
    """The power to which that entropy is raised: 1."""
    mirostat: Annotated[Literal[0, 1, 2], Choice({0: 0, 1: 1, 2: 2})]
    """Pick with version 1 or 2 of Mirostat: 0, which is off.

    `top_k`, `top_p` and `min_p` then apply only if you pass them.
    """
    mirostat_tau: Annotated[float, non_negative]
    """The surprise at which Mirostat aims: 5."""
    mirostat_eta: Annotated[float, non_negative]
    """How fast it adapts: 0.1."""
    adaptive_target: Annotated[float, probability]
    """Pick tokens whose probability averages this. It is off by default, and not for `mirostat`."""
    adaptive_decay: Annotated[float, Number(0, 0.99)]
    """How much of that average each token keeps: 0.9."""


class CacheOptions(TypedDict, total=False):
    """How a request uses the prompt cache."""

    cache: Annotated[bool | None, boolean]
    """True by default. False reads the whole prompt and keeps nothing, but may evict idle cache.

    In a conversation, the later turns hold that text too, and so default to False.
    """
    cache_salt: Annotated[str | None, _bounded_text]
    """Requests share a prefix only if theirs are equal, so that none can time another's prompts."""


class GenerationOptions(SamplingOptions, CacheOptions, total=False):
    """What every request takes. It may have one of `schema`, `regex`, `choices` and `grammar`."""

    max_tokens: Annotated[int | None, Integer()]
    """By default, until `n_ctx` is full. 0 only reads the prompt into the cache."""
    min_tokens: Annotated[int | None, Integer()]
    """For that many, end tokens and `stop_token_ids` are banned and `stop` is not heeded: 0.

    Reasoning counts. `max_tokens`, `n_ctx` and a constraint that allows no more still end the reply.
    """
    stop: Annotated[str | Sequence[str] | None, _stops]
    """Up to 256 strings of 1,024 bytes. The first to be complete ends the reply.

    They match inside a token, in reasoning and in tool calls. A stream holds back text that might begin
    one, and `Reply.tokens` keeps the tokens that spelled it.
    """
    stop_token_ids: Annotated[Sequence[int] | None, _stop_tokens]
    """Up to 256 tokens that end the reply, even with `ignore_eos`. That token is no part of it.

    Unless it is an end token, it cuts a constrained answer short, as a stop string does.
    """
    ignore_eos: Annotated[bool, boolean]
    """Ban the end tokens: False."""
    logprobs: Annotated[int | None, _logprobs]
    """Give each token's `Logprob`, with that many of the likeliest, up to 1,000. True is 0."""
    context_shift: Annotated[bool | None, boolean]
    """Go on past `n_ctx`, or read a longer prompt, by dropping tokens from the middle: False.

    BOS and the first `keep_tokens` stay, and as many of the newest as fill half of the rest. Those are
    read again, so the stream pauses. An image or a tile goes whole or not at all. It works on every
    kind of memory, but not on an encoder-decoder. Pass `max_tokens`, or only the model ends the reply.
    """
    keep_tokens: Annotated[int | None, Integer()]
    """How many stay at the start then: by default the prompt, up to half of `n_ctx`."""
    max_draft: Annotated[int | None, Integer()]
    """The longest draft: 15. 0 turns drafting off."""
    show_tokens: Annotated[bool | Sequence[str] | None, _shown]
    """Spell control tokens in the text: False, True for all, or a list of their spellings."""
    priority: Annotated[int | None, Integer(-checks.INT32_MAX)]
    """0 by default. A higher one takes the next step, and sets lower ones aside if it needs the room.

    Lower ones read no prompt until it has ended, but those that are writing go on beside its reply.
    """
    timeout: Annotated[float | None, Number(0, 10**6)]
    """Seconds from the call, queueing included, after which it fails with `RequestTimeoutError`.

    A stream first gives what was written. In a conversation, each round has that long.
    """
    adapters: Annotated[Adapters | None, scaled]
    """In place of the LLM's: one, a list, or a dict of them with scales from -10,000 to 10,000.

    An empty list is the plain model. Their changes add up in any order, and a LoRA's scale multiplies
    its file's `alpha / rank`. One that was made for another `Model` raises `InvalidArgumentError`.
    """
    regex: Annotated[str | None, _bounded_text]
    """A pattern in Rust's syntax, which the whole answer matches."""
    choices: Annotated[Sequence[str] | None, _choices]
    """The answer is one of these."""
    grammar: Annotated[str | None, grammar_text]
    """GBNF, starting at `root`."""
    grammar_triggers: Annotated[Trigger | Sequence[Trigger] | None, trigger_list]
    """The model writes freely until one comes, and the grammar reads from where it began.

    A str matches even inside a token, and an int is a token id. A pattern from `re.compile` is searched
    in the whole output after each token, and begins at its first group that holds anything, or else at
    its match. Reasoning in a chat sets off none. If the token that completes one goes on with text that
    the grammar forbids, the request raises `InvalidArgumentError`.
    """
    confidence: Annotated[bool | None, boolean]
    """True fills `Reply.confidence`. It needs a schema, or another form for the whole answer."""
    validate: Annotated[bool, boolean]
    """True by default. False skips checks against schemas, which a stranger's can make slow.

    `Reply.value` is then None, and a call's `error` no longer says whether its arguments fit the tool.
    """


class RenderOptions(TypedDict, total=False):
    """What shapes a chat's prompt."""

    tools: Annotated[Sequence[ToolLike | Tool] | None, tool_list]
    """Up to 512 functions, pydantic models, dataclasses or OpenAI tool dicts.

    The model is shown their docstrings and annotations, without the keywords that `functools.partial`
    has set. A name has up to 128 ASCII letters, digits and `_.:-`. The parameters have a schema's
    limits, and cannot be `*args` or `**kwargs`.

    A call is held to the tool's schema as it is written. What cannot be enforced is checked afterwards,
    and is refused at once in a dict with `"strict": True`.
    """
    tool_choice: Annotated[str | Mapping[str, Any] | None, _tool_choice]
    """`"auto"`, the default, `"none"`, `"required"`, or a tool's name or OpenAI's dict for one.

    Under `"none"` the model still sees the tools. A named tool is the only one that it sees, and it
    must call it. Beside a `schema` or another constraint, the model either calls or answers in that.
    """
    parallel_tool_calls: Annotated[bool | None, boolean]
    """By default allowed if the template can show them, unless `tool_choice` names a tool."""
    thinking: Annotated[bool | int | None, _thinking]
    """True by default. False or 0 turns reasoning off, and a count closes it after that many tokens.

    Reasoning that starts although it is off is closed at once. It counts towards `max_tokens`. On a
    template with no reasoning, this has no effect.
    """
    template_variables: Annotated[Mapping[str, Any] | None, _variables]
    """JSON values for the template, other than `messages`, `tools` and `add_generation_prompt`."""
    continue_final_message: Annotated[bool, boolean]
    """True goes on with the last message, which is the assistant's text. The reply holds what is new."""
    add_generation_prompt: Annotated[bool, boolean]
    """False leaves out the opening of the assistant's turn. What follows is not parsed."""
    template: Annotated[TemplateLike | None, _template]
    """In place of the LLM's. A str may name a file, so never pass a stranger's. The last 8 are kept."""
    now: Annotated[datetime | None, _moment]
    """What the template's `strftime_now`, `date_string` and `datetime` show: by default the clock."""
    show_schema: Annotated[bool | None, boolean]
    """True, the default, shows the `schema` and its descriptions before the user's last message."""


class ChatOptions(GenerationOptions, RenderOptions, total=False):
    """The keywords of `LLM.chat`."""

    thinking_message: Annotated[str | None, checks.text]
    """Written at the end of reasoning that `thinking` cuts short, such as `" Time to answer."`."""
    split_reasoning: Annotated[bool | None, boolean]
    """False leaves the reasoning in `text`, with its markup."""


class CompleteOptions(GenerationOptions, total=False):
    """The keywords of `LLM.complete`. Reasoning stays in `text`, and a constraint binds what follows."""

    suffix: Annotated[str | None, _suffix]
    """What comes after the reply, for a model with fill-in-the-middle tokens. It may be empty."""
    thinking: Annotated[bool | int | None, _thinking]
    """As for a chat. It needs `thinking_tags`, as does `thinking_message`."""
    thinking_message: Annotated[str | None, checks.text]
    """Written at the end of reasoning that `thinking` cuts short."""
    thinking_tags: Annotated[tuple[str, str] | None, _tags]
    """What marks reasoning, such as `("<think>", "</think>")`."""
