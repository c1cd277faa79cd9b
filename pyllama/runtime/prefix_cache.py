"""Keeps what finished requests read, and starts each new one from the longest usable prefix."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pyllama.core.adapters import Blend
from pyllama.core.memory import Checkpoint
from pyllama.core.state import State
from pyllama.core.stepper import Stepper
from pyllama.errors import ContextFullError, EngineError, UnsupportedError
from pyllama.runtime import checkpoints
from pyllama.runtime.planner import common_prefix


@dataclass(eq=False)
class Slot:
    """One of the context's sequences."""

    seq: int
    tokens: list[int] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    busy: bool = False
    shareable: bool = True
    last_used: int = 0
    blend: Hashable = ()
    """Which adapters read the tokens."""


class Match(NamedTuple):
    length: int = 0
    slot: Slot | None = None
    checkpoint: Checkpoint | None = None


class Allowance(NamedTuple):
    """The most that checkpoints may take, in all."""

    size: int
    number: int


class PrefixCache:
    def __init__(self, context: Stepper, allowance: Allowance) -> None:
        self.slots = [Slot(seq) for seq in range(context.n_seq)]
        self.uses_checkpoints = all(allowance) and not context.rewinds_freely
        self._context = context
        self._memory = context.memory
        self._allowance = allowance
        self._clock = itertools.count(1)

    @property
    def checkpoint_sizes(self) -> list[int]:
        """Slots that were copied from one another share their checkpoints."""
        sizes = {id(c.blob): c.blob.nbytes for slot in self.slots for c in list(slot.checkpoints)}
        return list(sizes.values())

    def find(self, tokens: list[int], limit: int, blend: Hashable = ()) -> Match:
        """The most that any slot can supply of the first `limit` tokens. Idle slots win ties."""
        slots = sorted(self._usable(blend), key=lambda slot: slot.busy)
        matches = (self._match(s, min(common_prefix(s.tokens, tokens), limit)) for s in slots)
        return max(matches, key=lambda match: match.length, default=Match())

    def fork(self, tokens: list[int], blend: Hashable = ()) -> int:
        """Where `tokens` part from all that is held, whether or not memory can rewind to there."""
        return max((common_prefix(s.tokens, tokens) for s in self._usable(blend)), default=0)

    def take(self, match: Match, blend: Hashable = (), *, shareable: bool) -> Slot:
        """A slot that holds the matched tokens, or none if the engine had no room to rewind."""
        self._load_or_empty(slot := self._slot_for(match), match)
        slot.busy, slot.shareable, slot.last_used = True, shareable, next(self._clock)
        slot.blend = blend
        return slot

    def insert(self, state: State) -> None:
        """Keep a snapshot as idle cache, if it is new and there is room. It is only a shortcut."""
        tokens = list(state.tokens or ())
        if self.find(tokens, len(tokens)).length == len(tokens):
            return
        self._context.use(Blend())  # a snapshot that does not fit is read again
        slot = self.take(Match(), shareable=True)
        try:
            while not slot.tokens:
                try:
                    self._context.restore(state, slot.seq)
                    slot.tokens = tokens
                except ContextFullError:
                    if not self.evict():
                        break
        finally:
            self.release(slot)

    def release(self, slot: Slot) -> None:
        slot.busy, slot.last_used = False, next(self._clock)
        if not slot.shareable:
            self._empty(slot)

    def trim(self, slot: Slot, tokens: list[int]) -> None:
        """Keep only what would serve a request for `tokens`."""
        self._load_or_empty(slot, self._match(slot, common_prefix(slot.tokens, tokens)))

    def clear(self) -> None:
        """A busy slot serves no other request from now on, and is emptied once it is released."""
        for slot in self.slots:
            slot.shareable = False
            if not slot.busy:
                self._empty(slot)
        if not any(slot.busy for slot in self.slots):
            self._context.wipe()

    def evict(self) -> bool:
        """Empty the idle slot that was used longest ago, if there is one."""
        idle = [slot for slot in self.slots if slot.tokens and not slot.busy]
        if idle:
            self._empty(min(idle, key=lambda slot: slot.last_used))
        return bool(idle)

    def resync(self) -> None:
        """After a step that stopped half way, forget whatever the memory has lost."""
        for slot in self.slots:
            if self._memory.span(slot.seq).stop != len(slot.tokens):
                self._empty(slot)

    def add_checkpoint(self, slot: Slot, n_prompt: int, pinned: int) -> None:
        if len(slot.tokens) <= last_checkpoint(slot):
            return
        checkpoint = self._context.checkpoint(slot.seq)
        if checkpoint.blob.nbytes > self._allowance.size:
            self.uses_checkpoints = False  # so prompts are no longer cut for nothing
            return
        taken = [*slot.checkpoints, checkpoint]
        kept = checkpoints.worth_keeping([c.position for c in taken], n_prompt) | {pinned}
        slot.checkpoints = [c for c in taken if c.position in kept]
        for victim in sorted(self.slots, key=lambda slot: (slot.busy, slot.last_used)):
            while victim.checkpoints and self._is_over_allowance():
                del victim.checkpoints[0]

    def _usable(self, blend: Hashable) -> list[Slot]:
        return [slot for slot in self.slots if slot.shareable and slot.blend == blend]

    def _is_over_allowance(self) -> bool:
        sizes = self.checkpoint_sizes
        return sum(sizes) > self._allowance.size or len(sizes) > self._allowance.number

    def _match(self, slot: Slot, common: int) -> Match:
        if common and common >= self._memory.rewind_limit(slot.seq):
            return Match(common, slot)
        for checkpoint in reversed(slot.checkpoints):
            if checkpoint.position <= common:
                return Match(checkpoint.position, slot, checkpoint)
        return Match()

    def _slot_for(self, match: Match) -> Slot:
        """Carry on in the matched slot, unless that would throw most of it away."""
        if match.slot and not match.slot.busy and 2 * match.length >= len(match.slot.tokens):
            return match.slot
        idle = (slot for slot in self.slots if not slot.busy)
        return min(idle, key=lambda slot: slot.last_used if slot.tokens else 0)

    def _load_or_empty(self, slot: Slot, match: Match) -> None:
        try:
            loaded = self._load(slot, match)
        except (EngineError, ContextFullError, UnsupportedError):
            loaded = False
        if not loaded:
            self._empty(slot)

    def _load(self, slot: Slot, match: Match) -> bool:
        length, source, checkpoint = match
        if source is None:
            return False
        if source is not slot:
            self._memory.copy(source.seq, slot.seq, stop=None if checkpoint else length)
        if checkpoint is None:
            self._memory.remove(slot.seq, length)
        elif not self._context.rewind(slot.seq, checkpoint):
            return False
        slot.tokens = source.tokens[:length]
        slot.checkpoints = [c for c in source.checkpoints if c.position <= length]
        return True

    def _empty(self, slot: Slot) -> None:
        slot.tokens, slot.checkpoints = [], []
        self._memory.remove(slot.seq)


def last_checkpoint(slot: Slot) -> int:
    return slot.checkpoints[-1].position if slot.checkpoints else 0
