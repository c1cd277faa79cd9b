"""Copies a sequence out of an executor, and puts one back. The caller holds its lock."""

import hashlib
from contextlib import suppress

from pyllama.core.context.executor import Executor
from pyllama.core.context.sequence import Record
from pyllama.core.context.state import StateData
from pyllama.core.context.step import Run, Step
from pyllama.core.model.model import loaded
from pyllama.core.native import engine
from pyllama.core.native.engine import Floats
from pyllama.errors import ContextFullError, StateError, UnsupportedError


def fingerprints(executor: Executor) -> tuple[str, str]:
    model = executor.model
    layout = f"{loaded(model).files.digest} {engine.version()} {executor.traits.layout}"
    return (
        f"{model.metadata.get('pyllama.family', model.architecture)}:{model.vocab.digest}",
        hashlib.sha256(layout.encode()).hexdigest(),
    )


def save(executor: Executor, seq: int, logits: Floats | None = None) -> StateData:
    """`logits` is the row after its last token, for an executor that does not keep them."""
    _require_storable(executor)
    sequences = executor.sequences
    sequences.reconcile(seq)
    tokens, edited = sequences[seq].tokens, sequences[seq].edited
    return StateData(
        None if tokens is None else tuple(tokens),
        sequences.end(seq),
        fingerprints(executor),
        sequences.last_logits(seq) if logits is None else logits.copy(),
        sequences.read(seq),
        edited,
    )


def restore(executor: Executor, state: StateData, seq: int) -> None:
    _require_storable(executor)
    _require_fit(executor, state, seq)
    needed = executor.sequences.cells_used(without=seq) + _cells(state)
    previous = save(executor, seq) if needed > executor.traits.cache_tokens else None
    try:
        _replace(executor, state, seq)
    except ContextFullError:
        if previous is not None:
            with suppress(ContextFullError):  # as a copy, it may have had no cells of its own
                _replace(executor, previous, seq)
        raise


def _require_storable(executor: Executor) -> None:
    _ = executor.handle.pointer
    if executor.traits.kind == "none":
        raise UnsupportedError("this model keeps no memory, so there is no state")
    if executor.traits.has_encoder:
        raise UnsupportedError("a state cannot hold an encoder's result: run `encode` again")


def _require_fit(executor: Executor, state: StateData, seq: int) -> None:
    (vocabulary, layout), n_vocab = fingerprints(executor), len(executor.model.vocab)
    if state.fingerprints[0] != vocabulary:
        raise StateError("this state is from a model of another architecture or vocabulary")
    if state.fingerprints[1] != layout and state.tokens is None:
        raise StateError(
            "this state needs other weights or cache settings, and has no tokens to replay"
        )
    has_stray_token = state.tokens and not 0 <= min(state.tokens) <= max(state.tokens) < n_vocab
    if has_stray_token or (state.logits is not None and len(state.logits) != n_vocab):
        raise StateError("this state is damaged: its tokens or logits do not fit its vocabulary")
    executor.require_positions(seq, state.length)


def _cells(state: StateData) -> int:
    return len(Record(edited=state.edited).positions(state.length))


def _replace(executor: Executor, state: StateData, seq: int) -> None:
    sequences, outputs = executor.sequences, executor.outputs
    sequences.keep_logits()
    outputs.clear()
    sequences.erase(seq)
    tokens = None if state.tokens is None else list(state.tokens)
    record = Record(tokens, state.logits, state.edited)
    is_alike = state.fingerprints == fingerprints(executor)
    if is_alike and sequences.replace(seq, state.blob, state.length, record):
        if state.logits is not None:
            outputs.logits.reset([0], {0: state.logits})
        return
    if tokens is None:
        raise executor.pool_is_full(_cells(state))
    try:
        for start in range(0, len(tokens), size := executor.traits.n_ubatch):
            executor.check(step := Step([Run(seq, tokens[start : start + size], 1)]))
            executor.run(step)
    except BaseException:
        outputs.clear()
        sequences.erase(seq)
        raise
