import pytest

from pyllama.core.stepper import Stepper


@pytest.fixture
def steps(monkeypatch):
    """Each step that the engine completes, as the lengths of its runs."""
    log, step = [], Stepper.step

    def record(context, runs, flags):
        if done := step(context, runs, flags):
            log.append([len(run.entries) for run in runs])
        return done

    monkeypatch.setattr(Stepper, "step", record)
    return log
