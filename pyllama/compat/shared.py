"""The options that one binding takes when loading, and another for a completion."""

from typing import Any

from pyllama._base import checks
from pyllama.compat.option import Given, Keywords, Option, needless, refusal, renamed, same

_SPLITS = checks.Choice({"none": False, "auto": None, "deepseek": None, "deepseek-legacy": None})
_RANDOM = (-1, 2**32 - 1)


def jinja(name: str) -> Option:
    def convert(value: Any, given: Given) -> Keywords:
        template = checks.text("chat_template", given.get("chat_template", ""))
        if not checks.boolean(name, value) and (not template or "{" in template):
            raise refusal(name, "to do without Jinja, name a built-in format in chat_template")
        return {}

    return Option(
        name, 'Jinja is used unless `template=` names a format, such as "llama3"', convert
    )


def _keep(value: Any, given: Given) -> Keywords:
    count = checks.integer("n_keep", value, -1)
    if given.get("ctx_shift") is False:
        return {}
    return {"context_shift": True, "keep_tokens": None if count < 0 else count}


def _reasoning_format(value: Any, given: Given) -> Keywords:
    return {"split_reasoning": _SPLITS("reasoning_format", value)}


OPTIONS = [
    renamed("chat_template", "template", meanings={"": None}),
    *same("seed", note="-1 is random", meanings=dict.fromkeys(_RANDOM)),
    *same("grammar", meanings={"": None}),
    *same("parallel_tool_calls"),
    *needless("the prompt shows whether reasoning has begun", "thinking_forced_open"),
    Option("n_keep", "`keep_tokens=` with `context_shift=True`. -1 is the default", _keep),
    Option(
        "reasoning_format",
        '"none" is `split_reasoning=False`, and the others are the default',
        _reasoning_format,
    ),
]
