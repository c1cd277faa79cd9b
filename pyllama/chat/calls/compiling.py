"""Makes the constraint on a request's calls, and keeps the latest grammars."""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cachetools import LRUCache

from pyllama.chat.calls.grammar import CallGrammar
from pyllama.chat.calls.lark import Writer
from pyllama.chat.calls.retyping import Misread
from pyllama.chat.calls.tree import Tree
from pyllama.chat.markup import Markup
from pyllama.chat.prompt import PromptTokenizer
from pyllama.chat.tools import Tool
from pyllama.core.text.template import Inputs, Rendering
from pyllama.core.text.vocab import Vocab
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.constraints.base import Constraint
from pyllama.runtime.constraints.guidance import Compiler, lark_grammar
from pyllama.runtime.constraints.triggers import Trigger, Triggered

_KEPT = 16


class _Written(NamedTuple):
    grammar: str
    starts: list[str]
    unenforced: dict[str, str]
    misread: Misread


class CallCompiler:
    def __init__(self, vocab: Vocab, tokenizer: PromptTokenizer, compiler: Compiler) -> None:
        self._vocab, self._tokenizer, self._compiler = vocab, tokenizer, compiler
        self._kept, self._lock = LRUCache[str, _Written](_KEPT), threading.Lock()

    def start(
        self,
        tools: Mapping[str, Tool],
        inputs: Inputs,
        syntax: Rendering,
        markup: Markup,
        *,
        waits: bool,
    ) -> tuple[Constraint, Misread]:
        """One that `waits` allows anything until a call begins."""
        offered = [tools[each["function"]["name"]] for each in inputs.tools]
        schemas = {tool.name: json.dumps(tool.parameters.opened) for tool in offered}
        key = json.dumps([syntax.grammar, schemas, inputs.parallel_tool_calls, waits])
        with self._lock:
            written = self._kept.get(key)
        written = written or self._write(schemas, inputs, syntax, markup, waits=waits)
        with self._lock:
            self._kept[key] = written
        for tool in (
            tool for tool in offered if tool.is_strict and tool.name in written.unenforced
        ):
            reason = written.unenforced[tool.name]
            raise InvalidArgumentError(f"the tool {tool.name!r} cannot be strict: {reason}")

        calls = self._compiler.start("tools", written.grammar)
        begun = self._tokenizer.markup(syntax.generation_prompt)
        # Where a call is a message of its own, the prompt has written its start.
        ends = (begun[start:] for start in range(len(begun)))
        begun = next(
            (end for end in ends if end[0] in syntax.visible_tokens and calls.takes(end)), []
        )
        constraint: Constraint = calls
        if waits:
            triggers: list[Trigger] = [*syntax.trigger_tokens, *_patterns(syntax)] or [
                *written.starts
            ]
            constraint = Triggered(calls, triggers, self._vocab, self._tokenizer.spell, calls.takes)
        for token in begun:
            constraint.accept(token)
        return constraint, written.misread

    def _write(
        self,
        schemas: dict[str, str],
        inputs: Inputs,
        syntax: Rendering,
        markup: Markup,
        *,
        waits: bool,
    ) -> _Written:
        writer = Writer(self._tokenizer.split_markup, markup.sample_of_calls())
        tree = Tree(syntax)
        if not (waits and tree.triggers):  # its parser may then be looser, or start half way
            tree = Tree(markup.requiring_a_call())
        calls = CallGrammar(
            tree,
            schemas,
            writer,
            is_parallel=inputs.parallel_tool_calls,
            opens_freely=waits and bool(syntax.trigger_patterns),
        )
        try:
            grammar = lark_grammar(writer.grammar(calls.pieces()))
        except RecursionError:
            raise InvalidArgumentError("the tools' schemas are nested too deeply") from None
        return _Written(grammar, calls.starts, calls.unenforced, calls.misread)


def _patterns(syntax: Rendering) -> Iterator[re.Pattern[str]]:
    """One that starts as the prompt ends would miss a call that comes first."""
    ends = [
        re.escape(syntax.generation_prompt[start:])
        for start in range(len(syntax.generation_prompt) - 1)
    ]
    for pattern in syntax.trigger_patterns:
        yield re.compile(pattern)
        if written := next((end for end in ends if pattern.startswith(end)), None):
            yield re.compile("^" + pattern.removeprefix(written))
