"""Keeps what finished jobs have read, and starts each new one from the longest usable prefix."""

import itertools
from concurrent.futures import Future
from typing import NamedTuple

from pyllama.core.context import saving
from pyllama.core.context.executor import Executor
from pyllama.core.context.state import StateData
from pyllama.errors import ContextFullError, EngineError, UnsupportedError
from pyllama.runtime.cache import checkpoints
from pyllama.runtime.cache.entry import Entry, Key
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.runtime.cache.slot import Claim, Slot
from pyllama.runtime.cache.tiers import Tiers, supersedes

_WORTH_WAITING = 4  # tokens that another job is about to read anyway


class Allowance(NamedTuple):
    """The most that checkpoints may take, in all."""

    size: int
    number: int


class PromptCache:
    """The caller holds the executor's lock."""

    def __init__(self, executor: Executor, allowance: Allowance, tiers: Tiers) -> None:
        self.slots = [Slot(executor, seq) for seq in range(executor.traits.n_seq)]
        self.allowance, self.tiers = allowance, tiers
        self._uses_checkpoints = all(allowance) and executor.traits.kind != "attention"
        self._executor, self._sequences = executor, executor.sequences
        self._clock = itertools.count(1)

    @property
    def checkpoint_sizes(self) -> list[int]:
        """Slots that were copied from one another share their checkpoints."""
        sizes = {id(c.blob): c.blob.nbytes for slot in self.slots for c in list(slot.checkpoints)}
        return list(sizes.values())

    def lease(self, claim: Claim) -> Slot | None:
        """A slot that holds what it can of the claim. None to wait for more, which is being read."""
        donors = self._donors(claim.key) if claim.is_shared else []
        length, donor = self._best(donors, claim.tokens, claim.reusable)
        if self._awaits(donors, claim, length + _WORTH_WAITING):
            return None
        below = self.tiers.find(claim, length) if claim.is_shared else None
        if isinstance(below, Future):
            return None
        restored = below and self._bring_back(below, claim)
        if below:
            length, donor = self._best(
                donors := self._donors(claim.key), claim.tokens, claim.reusable
            )
        fork = max((common_prefix(each.held, claim.tokens) for each in donors), default=0)
        slot = restored or self._vacated(donor, length, claim)
        self._branch(donor if donor and length else slot, slot, length)
        slot.claim, slot.key, slot.is_shared = claim, claim.key, claim.is_shared
        slot.n_prompt = claim.n_prompt
        if claim.is_shared and self._uses_checkpoints:
            slot.pinned = min(fork, claim.reusable) if claim.pinned is None else claim.pinned
            slot.cuts = {slot.pinned, *checkpoints.cuts(claim.n_prompt), len(slot.held)}
            try:
                self.advance(slot, is_streaming=False)
            except Exception:
                self.release(slot)
                raise
        return slot

    def advance(self, slot: Slot, *, is_streaming: bool) -> None:
        """After a step, take the checkpoint that is due."""
        held = len(slot.held)
        if self._uses_checkpoints and slot.claim and slot.claim.is_shared:
            gap = held - max((each.position for each in slot.checkpoints), default=0)
            is_due = is_streaming and (gap >= checkpoints.SPACING or held == slot.claim.n_prompt)
            is_sound = gap > 0 and self._sequences[slot.seq].boundary(held) == held
            if is_sound and (is_due or held in slot.cuts):
                self._add_checkpoint(slot, slot.claim.n_prompt)
        if slot.cuts:
            slot.cuts = {cut for cut in slot.cuts if cut > held}

    def release(self, slot: Slot) -> None:
        slot.claim, slot.cuts, slot.last_used = None, set(), next(self._clock)
        if not slot.is_shared:
            return self._sequences.erase(slot.seq)
        return self.tiers.offer(slot, last_chance=False)

    def insert(self, state: StateData, key: Key) -> bool:
        """Keep a state as idle cache, and say whether it is there now."""
        tokens = list(state.tokens or ())
        if self._best(self._donors(key), tokens, len(tokens))[0] == len(tokens):
            return True
        self._empty(slot := self._oldest())
        slot.key, slot.n_prompt, slot.is_shared = key, len(tokens), True
        slot.last_used = next(self._clock)
        while True:
            try:
                saving.restore(self._executor, state, slot.seq)
                return True
            except ContextFullError:
                if not self.evict():
                    return False

    def evict(self) -> bool:
        """Empty the idle slot that was used longest ago, if there is one."""
        idle = [slot for slot in self.slots if slot.held and not slot.claim]
        if idle:
            self._empty(min(idle, key=lambda slot: slot.last_used))
        return bool(idle)

    def clear(self) -> None:
        """A busy slot serves no other job from now on, and is emptied once it is released."""
        for slot in self.slots:
            slot.is_shared = False
            if not slot.claim:
                self._sequences.erase(slot.seq)
        if not any(slot.claim for slot in self.slots):
            self._sequences.clear(wipe=True)
        for entry in self.tiers.ram:
            self.tiers.ram.remove(entry)

    def _donors(self, key: Key) -> list[Slot]:
        """The idle ones come first, and so win ties."""
        alike = (slot for slot in self.slots if slot.is_shared and slot.key == key)
        return sorted(alike, key=lambda slot: slot.claim is not None)

    def _best(self, donors: list[Slot], tokens: list[int], most: int) -> tuple[int, Slot | None]:
        shared = (min(common_prefix(slot.held, tokens), most) for slot in donors)
        lengths = map(self._sequences.reach, [slot.seq for slot in donors], shared)
        return max(zip(lengths, donors, strict=True), key=lambda pair: pair[0], default=(0, None))

    def _awaits(self, donors: list[Slot], claim: Claim, at_least: int) -> bool:
        leader = None
        for slot in donors:
            if not slot.claim or slot.claim.priority < claim.priority:  # which may get no step
                continue
            shared = min(common_prefix(slot.claim.tokens, claim.tokens), claim.reusable)
            if shared >= at_least and shared > len(slot.held):
                leader, at_least = slot, shared + 1
        if leader:
            leader.cuts.add(at_least - 1)
        return leader is not None

    def _oldest(self) -> Slot:
        idle = (slot for slot in self.slots if not slot.claim)
        return min(idle, key=lambda slot: slot.last_used if slot.held else 0)

    def _vacated(self, donor: Slot | None, length: int, claim: Claim) -> Slot:
        """Carry on in the donor, unless that would throw most of it away."""
        slot = self._oldest()
        if donor and length and not donor.claim and 2 * length >= len(donor.held):
            slot = donor
        if slot is not donor or not length:
            self._keep(slot)
        elif not supersedes(claim, slot.held, slot.n_prompt):
            self._keep(slot, length)
        return slot

    def _bring_back(self, entry: Entry, claim: Claim) -> Slot | None:
        self.tiers.ram.touch(entry)
        self._empty(slot := self._oldest())
        while not self.tiers.restore(entry, slot, claim):
            if not self.evict():
                return None
        return slot

    def _branch(self, source: Slot, slot: Slot, length: int) -> None:
        try:
            self._sequences.branch(source.seq, slot.seq, length)
        except (EngineError, ContextFullError, UnsupportedError):
            self._sequences.erase(slot.seq)  # the engine had no room to rewind
        if slot.checkpoints and self._sequences.end(slot.seq) != len(slot.held):
            self._sequences.erase(slot.seq)  # one from the disk was not where it claimed to be
        slot.last_used = next(self._clock)

    def _empty(self, slot: Slot) -> None:
        self._keep(slot)
        self._sequences.erase(slot.seq)

    def _keep(self, slot: Slot, staying: int = 0) -> None:
        if slot.is_shared and slot.held:
            others = [each for each in self._donors(slot.key) if each is not slot]
            self.tiers.keep(slot, max(staying, self._best(others, slot.held, len(slot.held))[0]))

    def _add_checkpoint(self, slot: Slot, n_prompt: int) -> None:
        taken = [*slot.checkpoints, self._sequences.checkpoint(slot.seq)]
        if taken[-1].blob.nbytes > self.allowance.size:
            self._uses_checkpoints = False  # so prompts are no longer cut for nothing
            return
        kept = checkpoints.worth_keeping([c.position for c in taken], n_prompt) | {slot.pinned}
        self._sequences.keep_checkpoints(slot.seq, (c for c in taken if c.position in kept))
        for victim in sorted(self.slots, key=lambda slot: (bool(slot.claim), slot.last_used)):
            while victim.checkpoints and self._is_over_allowance():
                self._sequences.keep_checkpoints(victim.seq, victim.checkpoints[1:])

    def _is_over_allowance(self) -> bool:
        sizes = self.checkpoint_sizes
        return sum(sizes) > self.allowance.size or len(sizes) > self.allowance.number
