"""Learns the markup around a reply's parts, by rendering made-up replies and looking at them."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pyllama.chat.parsing import Parser
from pyllama.chat.prompt import PromptTokenizer, opens_reasoning
from pyllama.chat.templates import Template
from pyllama.core.text.template import Inputs, Rendering
from pyllama.core.text.vocab import Vocab
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.channel import Piece
from pyllama.runtime.constraints.reasoning import Frame

_REASONING, _ANSWER, _NAME = "reasoning_2468", "answer_2468", "name_2468"
_BLANKS = ("\n", "\n\n", " ")
_HI = {"role": "user", "content": "Hi"}
_LONGEST_OPENING = 160


class Markup:
    def __init__(
        self,
        template: Template,
        tokenizer: PromptTokenizer,
        vocab: Vocab,
        inputs: Inputs,
        syntax: Rendering,
        last_thought: str = "",
    ) -> None:
        """`last_thought` is written before the end of reasoning that has used up its budget."""
        self._template = template
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._inputs = inputs
        self._syntax = syntax
        self._begun = syntax.generation_prompt
        self._start, self._ends = syntax.reasoning_start, syntax.reasoning_ends
        self._is_open = opens_reasoning(syntax)
        self._last_thought = last_thought

    def frame(self, *, to_answer: bool) -> Frame:
        """Unless it leads `to_answer`, it stops where an answer and a tool call would part."""
        opening, bridge, direct = ("", "", "") if self._inputs.continues else self._surroundings()
        if not to_answer:
            bridge, direct = bridge.removesuffix(direct), ""
        encode = self._tokenizer.markup
        return Frame(
            start=self._start.encode(),
            ends=[end.encode() for end in self._ends],
            is_open=self._is_open,
            opening=encode("" if self._is_open else opening.rstrip()),
            closing=self._tokenizer.spell(self._last_thought) + encode(self._ends[0])
            if self._ends
            else [],
            bridge=encode(bridge if bridge.strip() else ""),
            direct=encode(direct if direct.strip() else ""),
            blanks=_blanks(self._tokenizer),
        )

    def call_opening(self) -> list[int]:
        """What comes before a tool's name: the least that the parser takes as a call, with no text."""
        if self._surroundings()[2].strip():
            return []  # every part of such a reply is a message, and a call has several ways in
        tool = self._inputs.tools[0]["function"]
        name, arguments = tool["name"], {"a": 1} if tool["parameters"]["properties"] else {}
        call = {
            "id": "call12345",
            "type": "function",
            "function": {"name": _NAME, "arguments": json.dumps(arguments)},
        }
        result = {"role": "tool", "content": _ANSWER, "tool_call_id": "call12345", "name": "x"}
        written = self._render([{"role": "assistant", "tool_calls": [call]}, result], False)
        turn = (
            "".join(text for text, _ in written.parts).rpartition(_REASONING)[2] if written else ""
        )
        # The real name may also be a word of the markup.
        before, found, after = turn.partition(_ANSWER)[0].rpartition(_NAME)
        before = before.replace(_NAME, name)
        closing = self._ends[0] if self._is_open else ""
        for length in range(min(len(before), _LONGEST_OPENING) + 1 if found else 0):
            opening = before[len(before) - length :]
            if self._starts_a_call(closing + opening + name + after):
                return self._committing(self._tokenizer.markup(opening))
        return []

    def _committing(self, opening: list[int]) -> list[int]:
        """After its first marker and the space that follows, the grammar allows nothing but a call."""
        for index, token in enumerate(opening):
            if token in self._syntax.visible_tokens:
                blank = itertools.takewhile(
                    lambda t: self._vocab.piece(t).isspace(), opening[index + 1 :]
                )
                return [*opening[: index + 1], *blank]
        return opening

    def _starts_a_call(self, text: str) -> bool:
        parser = Parser(self._syntax, continues=False)
        for token in self._tokenizer.markup(text):
            data = self._vocab.piece(token, special=True)
            parser.feed(Piece(data, [token], (), len(data)))
            delta = parser.advance()
            if delta.calls or delta.text.strip():
                return not delta.text.strip()
        return False

    def _surroundings(self) -> tuple[str, str, str]:
        """What opens the reasoning, what follows its end, and what leads to an answer without any."""
        before, found, after = self._up_to_answer(reasoning_content=_REASONING).partition(
            _REASONING
        )
        if not (found and self._ends and self._ends[0] in after):
            return self._start, "", self._past_the_prompt(self._up_to_answer())
        bridge = after.partition(self._ends[0])[2]
        # Where the answer is a message of its own, the bridge repeats the start of the turn.
        direct = bridge.partition(self._begun)[2] if self._begun and not self._is_open else ""
        return self._past_the_prompt(before), bridge, direct

    def _up_to_answer(self, **fields: str) -> str:
        written = self._render([{"role": "assistant", "content": _ANSWER, **fields}], True)
        return written.generation_prompt.partition(_ANSWER)[0] if written else ""

    def _render(self, replies: list[Mapping[str, Any]], continues: bool) -> Rendering | None:
        asked = _HI if continues else {"role": "user", "content": _REASONING}
        try:
            return self._template.apply(
                self._inputs._replace(messages=[asked, *replies], continues=continues)
            )
        except InvalidArgumentError:
            return None

    def _past_the_prompt(self, text: str) -> str:
        return text[len(os.path.commonprefix([self._begun, text])) :]


def frame_between(
    tags: Sequence[str], prompt: str, tokenizer: PromptTokenizer, last_thought: str
) -> Frame:
    """For a prompt that no template wrote."""
    start, end = tags
    return Frame(
        start=start.encode(),
        ends=[end.encode()],
        is_open=prompt.rfind(start) > prompt.rfind(end),
        opening=tokenizer.markup(start),
        closing=tokenizer.spell(last_thought) + tokenizer.markup(end),
        bridge=[],
        direct=[],
        blanks=_blanks(tokenizer),
    )


def _blanks(tokenizer: PromptTokenizer) -> list[int]:
    return [tokens[0] for tokens in map(tokenizer.markup, _BLANKS) if len(tokens) == 1]
