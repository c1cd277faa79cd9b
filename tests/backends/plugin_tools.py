"""A process cannot unload a plugin, so whatever may load one runs in a child."""

import sys
import textwrap
from pathlib import Path

from support import run_python
from tiny_models import tiny_model

import pyllama as pl

HERE = Path(__file__).parent
PYLLAMA = [sys.executable, "-m", "pyllama"]

_PRELUDE = """
import os, sys, warnings
from pathlib import Path
import numpy as np
import pyllama as pl
from pyllama.backends import hardware

warnings.simplefilter("error")
hardware._ROOT = Path(os.environ.get("MACHINE", "/"))
small, *arguments = sys.argv[1:]

def logits(model):
    exact = {"cache_type": "f32", "flash_attention": False, "threads": 1}
    with pl.Context(model, n_ctx=64, **exact) as context:
        batch = pl.Batch(context)
        batch.add(list(range(5, 45)))
        context.decode(batch)
        return context.logits(-1)

def agrees_with_cpu(model):
    expected = logits(pl.Model(model.path, gpu_layers=0))
    return expected.std() > 0.1 and np.abs(logits(model) - expected).max() < 1e-3

def names(devices):
    return [device.name for device in devices]

def refusal(kind, call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except kind as error:
        return str(error)
    raise AssertionError("it was not refused")

def warned(call, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(*arguments, **keywords), [str(warning.message) for warning in caught]

def in_fork(check):
    import signal
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    if not (pid := os.fork()):
        signal.alarm(100)
        check()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""


def small(architecture="llama"):
    return tiny_model(architecture, vocab="test")


def run(script, *arguments, **options):
    """The script has the names above, with `small` a model's path."""
    return run_python(_PRELUDE + textwrap.dedent(script), small(), *arguments, **options)


def state(name):
    return next(backend for backend in pl.backends.status() if backend.name == name)
