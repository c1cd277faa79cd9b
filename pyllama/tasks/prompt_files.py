"""A prompt's state in a file, so that another process need not read the prompt again."""

import itertools
import os

import numpy as np

from pyllama import _checks
from pyllama.core.adapters import Blend
from pyllama.core.history import UNEDITED
from pyllama.core.state import State
from pyllama.errors import InvalidArgumentError, StateError, UnsupportedError
from pyllama.runtime.channel import Channel
from pyllama.runtime.jobs import Loading, Reading, Saving, Use
from pyllama.runtime.worker import Worker
from pyllama.tasks.preparer import require_room


def save(worker: Worker, path: str | os.PathLike[str], prompt: list[int], use: Use) -> int:
    context, target = worker.scheduler.context, _checks.path("path", path)
    tokens = list(itertools.takewhile(lambda token: token >= 0, prompt))
    if prompt and not tokens:
        raise InvalidArgumentError("a state holds only the text before the first medium")
    _require_fit(worker, tokens)
    if use.blend.key:  # nothing in a file says which adapters read it, so it gets only the tokens
        state = State(
            tokens=tokens,
            logits=None,
            blob=np.empty(0, np.uint8),
            length=len(tokens),
            edited=UNEDITED,
            fingerprints=(context.fingerprints[0], ""),
        )
    else:
        worker.run([job := Saving(Channel(), tokens, cache=use.cache)])
        assert job.state is not None
        state = job.state
    state.write(target)
    return len(tokens)


def load(worker: Worker, path: str | os.PathLike[str], blend: Blend) -> list[int]:
    context, state = worker.scheduler.context, State.read(path)
    tokens = list(state.tokens or ())
    if state._fingerprints[0] != context.fingerprints[0]:
        raise StateError(f"{path} is from a model of another architecture or vocabulary")
    if not tokens or not 0 <= min(tokens) <= max(tokens) < len(context.model.vocab):
        raise StateError(f"{path} has no tokens, or some that are not in its vocabulary")
    _require_fit(worker, tokens)
    if state._fingerprints == context.fingerprints and not blend.key:
        worker.run([Loading(Channel(), state)])
    else:
        worker.run([Reading(Channel(), tokens.copy(), len(tokens), blend=blend)])
    return tokens


def _require_fit(worker: Worker, tokens: list[int]) -> None:
    context = worker.scheduler.context
    if context.first_token is not None:
        raise UnsupportedError("an encoder-decoder model has no prefix cache")
    require_room(len(tokens), len(tokens), context.max_positions)
