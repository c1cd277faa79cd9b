"""The options of `completion`."""

import contextlib
import json
import math
import re
from datetime import datetime
from typing import Any

from pyllama._base import checks
from pyllama.compat import drafting, inputs, shared
from pyllama.compat.option import (
    TYPES_ONLY,
    Given,
    Keywords,
    Option,
    elsewhere,
    left_out,
    needless,
    record,
    refusal,
    renamed,
    same,
)
from pyllama.core.sampling.stages import MAX_WINDOW
from pyllama.errors import InvalidArgumentError

_TOKEN, _WORD, _PATTERN, _FULL_PATTERN = range(4)  # llama.cpp's kinds of trigger
_FORMATS = checks.Choice({name: name for name in ("text", "json_object", "json_schema")})
_TAGS = ("thinking_start_tag", "thinking_end_tag")
_WHOLE = {-1: MAX_WINDOW}


def _thinking(value: Any, given: Given) -> Keywords:
    budget = checks.integer("thinking_budget_tokens", given.get("thinking_budget_tokens", -1), -1)
    if not checks.boolean("enable_thinking", given.get("enable_thinking", True)):
        return {"thinking": False}
    return {"thinking": budget if budget >= 0 else given.get("enable_thinking")}


def _tags(value: Any, given: Given) -> Keywords:
    tags = tuple(given.get(name, "") for name in _TAGS)
    if "messages" in given or not any(tags):
        return {}
    if not all(tags):
        raise InvalidArgumentError(f"{' and '.join(_TAGS)} go together")
    return {"thinking_tags": tags}


def _now(value: Any, given: Given) -> Keywords:
    if value == "":
        return {}
    with contextlib.suppress(TypeError, ValueError, OverflowError, OSError):
        return {"now": datetime.fromtimestamp(float(value)).astimezone()}
    raise checks.invalid("now", "seconds since 1970", value)


def _pure_content(value: Any, given: Given) -> Keywords:
    is_pure = checks.boolean("force_pure_content", value)
    return {"split_reasoning": False, "tool_choice": "none"} if is_pure else {}


def _tool_choice(value: Any, given: Given) -> Keywords:
    return {} if given.get("force_pure_content") or value == "" else {"tool_choice": value}


def _opens_reply(value: Any, given: Given) -> Keywords:
    opens = checks.boolean("add_generation_prompt", value)
    return {} if opens or given.get("prefill_text") else {"add_generation_prompt": False}


def _derived(name: str, ours: str) -> Option:
    """getFormattedChat gives these, so that `completion` can parse what follows its prompt."""

    def convert(value: Any, given: Given) -> Keywords:
        if value and "messages" not in given:
            raise refusal(name, "pass the messages in place of their prompt, and it is worked out")
        return {}

    return Option(name, f"With messages, the template supplies it{ours}", convert)


def _response_format(value: Any, given: Given) -> Keywords:
    fields = record("response_format", value, "type", "schema", "json_schema")
    kind = _FORMATS("response_format.type", fields.get("type"))
    if kind == "json_schema":
        inner = fields.get("json_schema", {"schema": fields.get("schema")})
        fields = record("response_format.json_schema", inner, "schema", "strict", "name")
        if "schema" not in fields:
            raise InvalidArgumentError("response_format.json_schema has no schema")
    if kind == "text" or given.get("grammar"):
        return {}
    return {"schema": fields.get("schema", {"type": "object"})}


def _json_schema(value: Any, given: Given) -> Keywords:
    if value == "" or given.get("grammar"):
        return {}
    try:
        return {"schema": json.loads(value) if isinstance(value, str) else value}
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"json_schema is not JSON: {error}") from None


def _triggers(value: Any, given: Given) -> Keywords:
    if not checks.boolean("grammar_lazy", given.get("grammar_lazy", False)):
        return {}
    if not (listed := checks.items("grammar_triggers", given.get("grammar_triggers", []))):
        raise InvalidArgumentError("grammar_lazy needs grammar_triggers")
    return {"grammar_triggers": [_trigger(item) for item in listed]}


def _trigger(item: Any) -> Any:
    fields = record("grammar_triggers", item, "type", "value", "token")
    kind = checks.integer("a type in grammar_triggers", fields.get("type"), _TOKEN, _FULL_PATTERN)
    if kind == _TOKEN:
        return fields.get("token")
    text = checks.text("a value in grammar_triggers", fields.get("value"))
    try:
        return (
            text if kind == _WORD else re.compile(text if kind == _PATTERN else rf"^(?:{text})\Z")
        )
    except (re.error, RecursionError, OverflowError) as error:
        raise InvalidArgumentError(f"a pattern in grammar_triggers is invalid: {error}") from None


def _biases(value: Any, given: Given) -> Keywords:
    biases: dict[int, float] = {}
    for pair in checks.items("logit_bias", value, "a list of pairs of token id and bias"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise checks.invalid("each of logit_bias", "a pair of token id and bias", pair)
        token = checks.integer("a token in logit_bias", pair[0])
        bias = -math.inf if pair[1] is False else checks.Number(-math.inf)("logit_bias", pair[1])
        biases[token] = biases.get(token, 0) + bias
    return {"logit_bias": biases}


def _floored(name: str) -> Option:
    def convert(value: Any, given: Given) -> Keywords:
        return {name: 0 if checks.Number()(name, value) < 0 else value}

    return Option(name, f"`{name}=`. Below 0 is 0", convert)


def _reset(value: Any, given: Given) -> Keywords:
    return {"cache": False} if checks.boolean("reset_kv_cache", value) else {}


OPTIONS = [
    Option("prompt", "`prompt=`, as `pl.Raw`: its control tokens are read as such", inputs.prompt),
    Option("media_paths", "`prompt=`, as a list of text and media", inputs.prompt),
    Option("messages", "`messages=`. Media that they name by path are opened", inputs.messages),
    Option(
        "prefill_text",
        "A last message of the assistant's, with `continue_final_message=True`",
        inputs.prefill_text,
    ),
    *(
        renamed(name, "max_tokens", "-1 is no limit", {-1: None})
        for name in ("n_predict", "max_tokens", "max_length")
    ),
    *same("stop", "ignore_eos"),
    renamed("n_probs", "logprobs", "They are those of the raw logits", {0: None}),
    *map(_floored, ("temperature", "top_k", "top_n_sigma")),
    *same("top_p", "min_p", "typical_p"),
    renamed("typ_p", "typical_p"),
    *same("xtc_threshold", "xtc_probability", "mirostat", "mirostat_tau", "mirostat_eta"),
    *same("repeat_penalty", "frequency_penalty", "presence_penalty"),
    renamed("penalty_repeat", "repeat_penalty"),
    renamed("penalty_freq", "frequency_penalty"),
    renamed("penalty_present", "presence_penalty"),
    *(
        renamed(name, "penalty_last_n", "-1 is the largest window", _WHOLE)
        for name in ("penalty_last_n", "repeat_last_n")
    ),
    *same("dry_multiplier", "dry_base", "dry_allowed_length", "dry_sequence_breakers"),
    *same("dry_penalty_last_n", note="-1 is the largest window", meanings=_WHOLE),
    Option("logit_bias", "`logit_bias=`, as a dict. false bans a token", _biases),
    *shared.OPTIONS,
    Option("grammar_lazy", "`grammar_triggers=`", _triggers),
    Option("grammar_triggers", "`grammar_triggers=`. Patterns are read as Python's", _triggers),
    renamed("preserved_tokens", "show_tokens"),
    Option("response_format", "`schema=`, unless there is a grammar", _response_format),
    Option("json_schema", "`schema=`, unless there is a grammar", _json_schema),
    *same("tools"),
    Option("tool_choice", "`tool_choice=`", _tool_choice),
    shared.jinja("jinja"),
    renamed("chat_template_kwargs", "template_variables"),
    Option("now", "`now=`, as a datetime", _now),
    Option("add_generation_prompt", "`add_generation_prompt=`", _opens_reply),
    Option("force_pure_content", '`split_reasoning=False` and `tool_choice="none"`', _pure_content),
    Option("enable_thinking", "`thinking=`", _thinking),
    Option("thinking_budget_tokens", "`thinking=`, as a count", _thinking),
    renamed("thinking_budget_message", "thinking_message", meanings={"": None}),
    *(
        Option(name, "`thinking_tags=`. With messages, the template supplies them", _tags)
        for name in _TAGS
    ),
    _derived("generation_prompt", ": `prompt.reply_format.opening`"),
    _derived("chat_parser", ", and `llm.chat` parses with it"),
    *drafting.options(loading=False),
    Option("reset_kv_cache", "`cache=False`. See also `llm.clear_cache()`", _reset),
    *needless("the cache compares tokens, and so is never stale", "prompt_id", "config_id"),
    *needless("`llm.stream_chat` and `llm.stream_complete` stream", "stream"),
    *elsewhere("set `llm.threads`, which holds for all requests", "n_threads"),
    *elsewhere("call `llm.load_state(path)` first", "load_state_path"),
    *needless("a request uses only as much of a state as it shares", "load_state_size"),
    *elsewhere(
        "call `llm.save_state(path, prompt)`, on what `llm.render` or `llm.tokenize` gives",
        "save_prompt_state_path",
    ),
    *elsewhere("call `llm.save_state(path, prompt.tokens + reply.tokens)`", "save_state_path"),
    *elsewhere("call `llm.save_state(path, prompt.tokens[:size])`", "save_state_size"),
    *left_out(TYPES_ONLY, "system_prompt"),
    *elsewhere("`speaker.speak(text)` keeps to its text by itself", "guide_tokens"),
]
