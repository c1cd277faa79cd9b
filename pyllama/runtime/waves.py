"""For encoder-decoder models. A context holds one encoder result, so none can join a wave."""

from pyllama.core.batch import Run
from pyllama.runtime.jobs import Job
from pyllama.runtime.scheduler import Scheduler


class WaveScheduler(Scheduler):
    def _dequeue(self) -> None:
        if self.admitted:
            return
        super()._dequeue()
        wave = [request for job in list(self.admitted) if (request := self._start(job))]
        if not wave:
            return
        self.context.use(wave[0].job.blend)
        runs = [Run(request.slot.seq, request.job.source, 0) for request in wave]
        if not self.context.encode_runs(runs, [request.job.channel.flag for request in wave]):
            for request in wave:  # all have ended
                self._leave(request.job)
            self._crowded = False
        elif self._prompt_pause:
            self._rest()

    def _fits(self, job: Job) -> bool:
        is_alike = all(other.blend.key == job.blend.key for other in self.admitted)
        sources = sum(len(other.source) for other in (*self.admitted, job))
        return is_alike and sources <= self.context.n_ubatch and super()._fits(job)
