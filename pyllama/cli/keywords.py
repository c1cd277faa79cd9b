"""The library's errors name keywords, and someone at a command line knows flags."""

import re

import click

# A lone word, which is no part of a path or of a quoted value.
_WORD = re.compile(r"(?<!\S)(?P<name>[a-z_]+)(?P<value>=True|=)?(?=[\s,:;']|\.?$)")


def flags_of(command: click.Command) -> dict[str | None, str]:
    options = (p for p in command.params if isinstance(p, click.Option))
    return {option.name: max(option.opts, key=len) for option in options}


def as_flags(message: str, command: click.Command) -> str:
    flags = flags_of(command)

    def replace(word: re.Match[str]) -> str:
        name, value = word["name"], word["value"]
        is_subject = not word.start() and message.startswith(" must ", word.end())
        if name not in flags or not (value or "_" in name or is_subject):
            return word[0]
        return flags[name] + " " * message.startswith("='", word.end("name"))

    return _WORD.sub(replace, message)
