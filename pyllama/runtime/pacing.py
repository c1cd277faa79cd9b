"""For machines that overheat, or whose GPU also draws the screen."""

from collections.abc import Callable
from time import sleep

from pyllama.core.stepper import Stepper
from pyllama.runtime.drafting import Drafter
from pyllama.runtime.prefix_cache import Allowance
from pyllama.runtime.scheduler import Scheduler


class PacedScheduler(Scheduler):
    """Rests between steps, for as long as a prompt is being read."""

    def __init__(
        self,
        context: Stepper,
        allowance: Allowance,
        new_drafter: Callable[[], Drafter] | None,
        pause: float,
    ) -> None:
        super().__init__(context, allowance, new_drafter)
        self._pause = pause

    def step(self) -> None:
        super().step()
        if any(len(r.slot.tokens) < job.n_prompt for job, r in self.admitted.items() if r):
            sleep(self._pause)
