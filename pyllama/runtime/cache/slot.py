"""A sequence that the prompt cache lends to a job, or keeps idle."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from pyllama.core.context import saving
from pyllama.core.context.executor import Executor
from pyllama.core.context.sequence import Checkpoint
from pyllama.core.context.state import StateData
from pyllama.core.native.engine import Floats
from pyllama.runtime.cache.entry import Entry, Key


class Claim(NamedTuple):
    """What a job asks of the cache."""

    tokens: list[int]
    """The job's own list, which grows."""
    reusable: int
    """How many of them may come from the cache."""
    n_prompt: int
    key: Key
    is_shared: bool
    priority: int
    search: list[Future[Entry | None]]
    """The job's own list, which holds its search of the disk until it is seated."""
    pinned: int | None = None
    """Where later claims will part from it, if that is known."""


@dataclass(eq=False)
class Slot:
    executor: Executor
    seq: int
    claim: Claim | None = None
    """None while it is idle."""
    key: Key = field(default_factory=Key)
    n_prompt: int = 0
    is_shared: bool = True
    last_used: int = 0
    cuts: set[int] = field(default_factory=set)
    """Positions at which a step must end, for a checkpoint or for a job that shares them."""
    pinned: int = 0
    """The position of a checkpoint that later jobs are likely to start from."""

    @property
    def held(self) -> list[int]:
        return cast(list[int], self.executor.sequences[self.seq].tokens)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return self.executor.sequences[self.seq].checkpoints

    def save(self, logits: Floats) -> StateData:
        return saving.save(self.executor, self.seq, logits)
