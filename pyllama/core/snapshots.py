"""Saving a sequence as a State, and putting one back. The caller holds the context's lock."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import TYPE_CHECKING

from pyllama.core import engine
from pyllama.core.batch import Batch
from pyllama.core.history import History
from pyllama.core.memory import WHOLE
from pyllama.core.state import State
from pyllama.errors import ContextFullError, StateError, UnsupportedError

if TYPE_CHECKING:
    from pyllama.core.context import Context


def save(context: Context, seq: int) -> State:
    memory, seq = context.memory, _storable(context, seq)
    history, length = memory._histories[seq], memory._end(seq)
    replayable = history.tokens is not None and len(history.tokens) == length
    return State(
        tokens=history.tokens if replayable else None,
        logits=history.last_logits(context._outputs.logits),
        blob=memory._read(seq, WHOLE),
        length=length,
        edited=history.edited,
        fingerprints=_fingerprints(context),
    )


def restore(context: Context, state: State, seq: int) -> None:
    memory, seq = context.memory, _storable(context, seq)
    _require_fit(context, state, seq)
    others = (other for other in range(context.n_seq) if other != seq)
    may_not_fit = memory._cells_used(others) + state._cells > context.cache_tokens
    previous = save(context, seq) if may_not_fit else None
    try:
        _replace(context, state, seq)
    except ContextFullError:
        if previous is not None:
            with suppress(ContextFullError):  # as a copy, it may have had no cells of its own
                _replace(context, previous, seq)
        raise


def _storable(context: Context, seq: int) -> int:
    _ = context.handle
    if context.memory.kind == "none":
        raise UnsupportedError("this model keeps no memory, so there is no state")
    if context._has_encoder:
        raise UnsupportedError("a state cannot hold an encoder's result: run `encode` again")
    return context.memory._seq(seq)


def _fingerprints(context: Context) -> tuple[str, str]:
    """What decides whether a state opens, and whether its blob can be used."""
    model = context.model
    layout = f"{model._files.digest} {engine.version()} {context._layout}"
    return (
        f"{model.metadata.get('pyllama.family', model.architecture)}:{model.vocab._digest}",
        hashlib.sha256(layout.encode()).hexdigest(),
    )


def _require_fit(context: Context, state: State, seq: int) -> None:
    vocabulary, layout = _fingerprints(context)
    n_vocab = len(context.model.vocab)
    if state._fingerprints[0] != vocabulary:
        raise StateError("this state is from a model of another architecture or vocabulary")
    if state._fingerprints[1] != layout and state.tokens is None:
        raise StateError(
            "this state needs other weights or cache settings, and has no tokens to replay"
        )
    has_stray_token = state.tokens and not 0 <= min(state.tokens) <= max(state.tokens) < n_vocab
    if has_stray_token or (state._logits is not None and len(state._logits) != n_vocab):
        raise StateError("this state is damaged: its tokens or logits do not fit its vocabulary")
    context._require_positions(seq, len(state))


def _replace(context: Context, state: State, seq: int) -> None:
    context._before_new_outputs(())
    context._outputs.clear()
    context.memory._erase(seq)
    if state._fingerprints == _fingerprints(context) and _load_blob(context, state, seq):
        return
    if state.tokens is None:
        raise context._pool_is_full(state._cells)
    try:
        _replay(context, state.tokens, seq)
    except BaseException:
        context._outputs.clear()
        context.memory._erase(seq)
        raise


def _load_blob(context: Context, state: State, seq: int) -> bool:
    memory = context.memory
    if not memory._write(seq, state._blob, WHOLE) or memory._end(seq) != len(state):
        memory._erase(seq)
        return False
    tokens = None if state.tokens is None else list(state.tokens)
    memory._histories[seq] = History(tokens, state._logits, state._edited)
    if state._logits is not None:
        context._outputs.logits.reset([0], {0: state._logits})
    return True


def _replay(context: Context, tokens: tuple[int, ...], seq: int) -> None:
    with Batch(context) as batch:
        for start in range(0, len(tokens), context.n_ubatch):
            batch.clear()
            batch.add(tokens[start : start + context.n_ubatch], seq)
            context.decode(batch)
