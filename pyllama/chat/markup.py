"""Learns the markup around a reply's parts, by rendering made-up replies and looking at them."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from pyllama._base.texts import past_shared_start
from pyllama.chat.prompt import PromptTokenizer, opens_reasoning
from pyllama.chat.templates import Template
from pyllama.core.text.template import Inputs, Rendering
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.constraints.reasoning import Frame

SAMPLE_TOOL, SAMPLE_ARGUMENT = "name_2468", "b_2468"
_REASONING, _ANSWER = "reasoning_2468", "answer_2468"
_BLANKS = ("\n", "\n\n", " ")
_HI = {"role": "user", "content": "Hi"}


class Markup:
    def __init__(
        self,
        template: Template,
        tokenizer: PromptTokenizer,
        inputs: Inputs,
        syntax: Rendering,
        last_thought: str = "",
    ) -> None:
        """`last_thought` is written before the end of reasoning that has used up its budget."""
        self._template = template
        self._tokenizer = tokenizer
        self._inputs = inputs
        self._begun = syntax.generation_prompt
        self._start, self._ends = syntax.reasoning_start, syntax.reasoning_ends
        self._is_open = opens_reasoning(syntax)
        self._last_thought = last_thought

    def frame(self, *, to_answer: bool) -> Frame:
        """Unless it leads `to_answer`, it stops where an answer and a tool call would part."""
        opening, bridge, direct = self._surroundings
        has_channels, has_bridge = bool(direct.strip()), bool(bridge.strip())
        if not to_answer:
            bridge, direct = bridge.removesuffix(self._lead), ""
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
            blanks=[] if has_bridge else _blanks(self._tokenizer),
            exits={end.encode(): encode(end) for end in self._ends[1:] if self._ends[0] not in end},
            has_channels=has_channels,
        )

    def lead_to_answer(self) -> list[int]:
        """From where an answer and a tool call part."""
        return self._tokenizer.markup(self._lead if self._lead.strip() else "")

    def requiring_a_call(self) -> Rendering:
        return self._template.apply(
            self._inputs._replace(messages=[_HI], tool_choice="required", continues=False)
        )

    def sample_of_calls(self, **fields: str) -> str:
        """A turn with made-up calls, as the template writes it."""
        function = {
            "name": SAMPLE_TOOL,
            "arguments": json.dumps({"a_2468": "b", SAMPLE_ARGUMENT: 1}),
        }
        ids = ["call12345", "call67890"][: 1 + self._inputs.parallel_tool_calls]
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        results = [
            {"role": "tool", "content": _ANSWER, "tool_call_id": i, "name": SAMPLE_TOOL}
            for i in ids
        ]
        written = self._render(
            [{"role": "assistant", "tool_calls": calls, **fields}, *results], False
        )
        text = "".join(text for text, _ in written.parts) if written else ""
        return text.rpartition(_REASONING)[2].partition(_ANSWER)[0]

    @cached_property
    def _lead(self) -> str:
        _, bridge, direct = self._surroundings
        if direct.strip() or not bridge.strip():
            return direct
        turn = self.sample_of_calls(reasoning_content=_REASONING).partition(self._ends[0])[2]
        parts = [part for part in re.split(r"(?=<)", bridge) if part]
        shared = max(n for n in range(len(parts) + 1) if turn.startswith("".join(parts[:n])))
        return "".join(parts[shared:])

    @cached_property
    def _surroundings(self) -> tuple[str, str, str]:
        """What opens the reasoning, what follows its end, and what leads to an answer without any."""
        if self._inputs.continues:
            return "", "", ""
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
        return past_shared_start(text, self._begun)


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
