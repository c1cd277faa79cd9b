"""What lies below the slots: where a sequence goes when it loses its own, and how it comes back."""

from concurrent.futures import Future

from pyllama.core.context.executor import Executor
from pyllama.core.context.sequence import Record
from pyllama.runtime.cache.disk import Disk
from pyllama.runtime.cache.entry import Entry, is_worth_copying, reach
from pyllama.runtime.cache.folder import LEAST_TOKENS
from pyllama.runtime.cache.prefixes import common_prefix
from pyllama.runtime.cache.ram import Ram
from pyllama.runtime.cache.slot import Claim, Slot

_OPENING = 8  # tokens at a prompt's end, which a template may spell otherwise in the next turn


class Tiers:
    """The caller holds the executor's lock."""

    def __init__(self, executor: Executor, ram: Ram, disk: Disk | None) -> None:
        self.ram, self.disk = ram, disk
        self._traits, self._sequences = executor.traits, executor.sequences

    def find(self, claim: Claim, at_hand: int) -> Entry | Future[Entry | None] | None:
        """One that gives well over the tokens `at_hand`, or a search of the disk that is under way."""
        best = None
        for entry in self.ram.nearest(claim.key, claim.tokens):
            if is_worth_copying(
                (usable := self._usable(entry, claim)) - at_hand, len(entry.tokens)
            ):
                best, at_hand = entry, usable
        if not self.disk or claim.reusable - at_hand < LEAST_TOKENS:
            return best
        if not claim.search:
            claim.search.append(self.disk.find(claim.key, claim.tokens[: claim.reusable], at_hand))
        if not (search := claim.search[0]).done():
            return search
        found = None if search.exception() else search.result()
        return found if found and self._usable(found, claim) > at_hand else best

    def restore(self, entry: Entry, slot: Slot, claim: Claim) -> bool:
        """Into an empty slot, if the pool has room. It also stays below, unless it is superseded."""
        record = Record(entry.tokens.copy(), checkpoints=list(entry.checkpoints))
        if is_back := self._sequences.replace(slot.seq, entry.blob, len(entry.tokens), record):
            slot.key, slot.n_prompt, slot.is_shared = entry.key, entry.n_prompt, True
            goes_on = supersedes(claim, entry.tokens, entry.n_prompt)
            self.ram.remove(entry) if goes_on else self.ram.touch(entry)
        return is_back

    def keep(self, slot: Slot, elsewhere: int) -> None:
        """Before a slot is emptied. The first tokens that other slots hold are `elsewhere`."""
        held, nearest = slot.held, self.ram.nearest(slot.key, slot.held)
        kept = max([elsewhere, *(common_prefix(entry.tokens, held) for entry in nearest)])
        if not is_worth_copying(len(held) - kept, len(held)):
            return
        if self._sequences.size(slot.seq) > self.ram.budget:
            self.offer(slot, last_chance=True)
        elif entry := self._copy(slot):
            for dropped in self.ram.put(entry):
                self._write(dropped)

    def offer(self, slot: Slot, *, last_chance: bool) -> None:
        """To the disk, while it stays in its slot."""
        if self.disk and self.disk.wants(slot.key, slot.held, last_chance=last_chance):
            fits = self._sequences.size(slot.seq) <= self.disk.folder.budget
            if fits and (entry := self._copy(slot)):
                self.disk.put(entry)

    def flush(self, slots: list[Slot]) -> None:
        """Write all that a restart would lose."""
        if not self.disk:
            return
        for each in [*self.ram, *slots]:
            self.disk.flush()
            self._write(each) if isinstance(each, Entry) else self.offer(each, last_chance=True)

    def _write(self, entry: Entry) -> None:
        if self.disk and self.disk.wants(entry.key, entry.tokens, last_chance=True):
            self.disk.put(entry)

    def _copy(self, slot: Slot) -> Entry | None:
        try:
            blob = self._sequences.read(slot.seq)
        except MemoryError:
            return None
        return Entry(slot.key, slot.held.copy(), slot.n_prompt, blob, list(slot.checkpoints))

    def _usable(self, entry: Entry, claim: Claim) -> int:
        shared = min(common_prefix(entry.tokens, claim.tokens), claim.reusable)
        positions = [checkpoint.position for checkpoint in entry.checkpoints]
        return reach(self._traits, len(entry.tokens), positions, shared)


def supersedes(claim: Claim, tokens: list[int], n_prompt: int) -> bool:
    """Whether it is a retry or a later turn, so that at most an old reply would be lost to it."""
    return common_prefix(tokens, claim.tokens) >= n_prompt - _OPENING
