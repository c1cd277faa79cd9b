import pytest
from support import replace_steps

from pyllama.core.context.executor import Executor


@pytest.fixture
def steps(monkeypatch):
    """Each step that the engine completes, as the lengths of its runs."""
    log, take = [], Executor.run

    def record(executor, step, flags):
        if done := take(executor, step, flags):
            log.append([len(run.entries) for run in step.runs])
        return done

    replace_steps(monkeypatch, record)
    return log
