"""Splits a model's output into reasoning, text and tool calls, as it arrives. It does no I/O."""

import codecs
import contextlib
import random
import string
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyllama._base.texts import past_shared_start
from pyllama.chat.calls.retyping import Misread, retyped
from pyllama.core.text.template import Rendering
from pyllama.errors import EngineError
from pyllama.runtime.channel import Piece

# Beside each byte, the parser wants the id of the token that starts there.
_SAME_TOKEN, _TEXT = -1, 2**31 - 1
_PROBE = "x"


@dataclass(frozen=True)
class ToolCallDelta:
    """More of the call at `index`. The first delta has its id and name."""

    index: int
    """The call's place among the reply's."""
    id: str | None
    """None after the first delta."""
    name: str | None
    """None after the first delta."""
    arguments: str
    """More of their JSON text."""


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class Parts(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()


class Parser:
    """Upstream's parser reads all the output each time, so the caller chooses when to `advance`."""

    def __init__(
        self, syntax: Rendering, misread: Misread, *, continues: bool, splits_reasoning: bool = True
    ) -> None:
        self._syntax, self._misread = syntax, misread
        self._splits_reasoning = splits_reasoning
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._output = bytearray()
        self._ids_by_byte = array("i")
        self._unmarked = b""
        self._tokens: deque[tuple[int, int]] = deque()
        self._ids: list[str] = []
        self._prefilled = Parts()
        self._prefilled = (continues and self._parse(partial=True)) or Parts()
        self.parts = Parts()
        """What has been handed out; after `finish`, the whole reply."""

    def feed(self, piece: Piece) -> None:
        """Upstream needs valid UTF-8, and to know where each token starts."""
        self._unmarked += piece.data
        self._tokens.extend((token, piece.size) for token in piece.tokens)
        while self._tokens and self._tokens[0][1] <= len(self._unmarked):
            token, size = self._tokens.popleft()
            own, self._unmarked = self._unmarked[:size], self._unmarked[size:]
            text = self._decoder.decode(own).encode()
            self._write(text)
            if own and text.endswith(own):
                self._ids_by_byte[-size] = token

    def advance(self) -> Delta:
        """What is new. A reading that takes something back is passed over, as more may mend it."""
        parts = self._parse(partial=True)
        parts = parts and self._as_shown(parts)
        return self._move_to(parts) if parts and _extends(parts, self.parts) else Delta()

    def finish(self, *, cut_short: bool) -> Delta:
        self._write(self._decoder.decode(self._unmarked, final=True).encode())
        parts = self._parse(partial=False)
        if not parts or not (parts.text or parts.calls or (parts.reasoning and cut_short)):
            parts = self._salvage(cut_short)
        elif cut_short:
            parts = self._without_an_opening(parts)
        return self._move_to(self._as_shown(parts))

    def _as_shown(self, parts: Parts) -> Parts:
        """Reasoning that is not split off stays as it was written, with its markup."""
        if self._splits_reasoning or not parts.reasoning:
            return parts
        output = self._output.decode()
        ends = (output.find(end) + len(end) for end in self._syntax.reasoning_ends if end in output)
        return Parts(output[: min(ends, default=None)] + parts.text, "", parts.calls)

    def _write(self, text: bytes) -> None:
        if text:
            self._ids_by_byte.extend([_TEXT, *[_SAME_TOKEN] * (len(text) - 1)])
            self._output += text

    def _without_an_opening(self, parts: Parts) -> Parts:
        """A marker at the very end was about to open a call, and is no text."""
        sure = self._parse(partial=True) or parts
        held = parts.text.removeprefix(sure.text).strip().encode()
        is_last = bool(held) and self._output.endswith(held)
        is_marker = is_last and self._ids_by_byte[-len(held)] in self._syntax.visible_tokens
        return sure if is_marker else parts

    def _salvage(self, cut_short: bool) -> Parts:
        """Output that misses the format is text, from wherever its reasoning ends."""
        parts = self._parse(partial=True) or Parts()
        if cut_short and parts.calls:
            return parts
        # Markup that leads up to an empty answer is no text.
        probed = self._parse(partial=False, output=self._output + _PROBE.encode())
        if probed and probed.text == _PROBE:
            return probed._replace(text="")
        for end in self._syntax.reasoning_ends:
            split = self._split_at(end.encode())
            if split.reasoning and len(split.reasoning) >= len(parts.reasoning):
                return split
        if parts.reasoning:
            return Parts(reasoning=parts.reasoning)
        only_markup = cut_short and not parts.text and self._parse(partial=False) is not None
        return Parts("" if only_markup else self._output.decode())

    def _split_at(self, end: bytes) -> Parts:
        """At the last `end` that closes more reasoning, since some formats reason several times."""
        parts, at = Parts(), 0
        while (at := self._output.find(end, at)) >= 0:
            at += len(end)
            before = self._parse(partial=True, output=self._output[:at]) or Parts()
            if len(before.reasoning) <= len(parts.reasoning):
                break
            parts = Parts(self._output[at:].decode().lstrip(), before.reasoning)
        return parts

    def _parse(self, *, partial: bool, output: bytearray | None = None) -> Parts | None:
        """Read all the output, or in its place one that is shorter or longer."""
        data = bytes(self._output if output is None else output)
        ids = self._ids_by_byte[: len(data)]
        ids.extend([_TEXT] * (len(data) - len(ids)))
        with contextlib.suppress(EngineError):
            text, reasoning, calls = self._syntax.parse(data, ids, partial)
            return Parts(
                text.removeprefix(self._prefilled.text),
                reasoning.removeprefix(self._prefilled.reasoning),
                [self._call(*call) for call in calls if call[1]],
            )
        return None

    def _call(self, call_id: str, name: str, arguments: str) -> Call:
        others = self._misread.get(name)
        return Call(call_id, name, retyped(arguments, others) if others else arguments)

    def _move_to(self, parts: Parts) -> Delta:
        deltas = []
        for index, call in enumerate(parts.calls):
            if index >= len(self.parts.calls):
                self._ids.append(call.id or _new_id())
                deltas.append(ToolCallDelta(index, self._ids[index], call.name, call.arguments))
            elif more := _added(self.parts.calls[index].arguments, call.arguments):
                deltas.append(ToolCallDelta(index, None, None, more))
        before = self.parts
        calls = [call._replace(id=id) for call, id in zip(parts.calls, self._ids, strict=False)]
        self.parts = parts._replace(calls=calls)
        return Delta(
            _added(before.text, parts.text), _added(before.reasoning, parts.reasoning), deltas
        )


def _extends(new: Parts, old: Parts) -> bool:
    return (
        new.text.startswith(old.text)
        and new.reasoning.startswith(old.reasoning)
        and len(new.calls) >= len(old.calls)
        and all(
            a.name == b.name and a.arguments.startswith(b.arguments)
            for a, b in zip(new.calls, old.calls, strict=False)
        )
    )


def _added(old: str, new: str) -> str:
    return past_shared_start(new, old)


def _new_id() -> str:
    """Nine letters and digits, since Mistral's templates accept nothing else."""
    return "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))
