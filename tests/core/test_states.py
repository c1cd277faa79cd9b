"""Saving and restoring, in memory and through files."""

import hashlib
import json
import os
import struct

import numpy as np
import pytest
from core.helpers import STALE, distance, error_after, exact_context, feed
from support import TESTS, TOLERANCE, fresh_logprobs, random_tokens, run_python
from tiny_models import KINDS, N_EMBD, tiny_model

import pyllama as pl
from pyllama.core.context import stored
from pyllama.core.context.executor import Executor
from pyllama.core.context.state import data_of

A, B = random_tokens(100, 1), random_tokens(70, 2)


def state_of(model, tokens, **settings):
    with exact_context(model, **settings) as context:
        feed(context, tokens)
        return context.save()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.state"


@pytest.fixture
def steps(monkeypatch):
    """Grows with every step, and so tells a replay from a load of the blob."""
    taken, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *args: taken.append(1) or run(*args))
    return taken


@pytest.mark.parametrize("sizes", [{}, {"n_ctx": 101, "n_seq": 5, "n_ubatch": 16}])
def test_a_file_restores_without_reading_its_tokens_again(any_model, path, sizes, steps):
    state_of(any_model, A).write(path)
    context = exact_context(any_model, **{"n_seq": 3, **sizes})
    feed(context, B, 2)
    feed(context, B, 0)
    steps.clear()
    context.restore(state := pl.State.read(path), 2)
    assert (steps, len(state), state.tokens) == ([], 100, tuple(A))
    assert distance(context.logits(-1), fresh_logprobs(any_model, A)[0]) < TOLERANCE
    assert error_after(context, A, 2) < TOLERANCE
    assert error_after(context, B, 0) < TOLERANCE


def test_a_state_can_be_restored_again_and_again(any_model):
    context = exact_context(any_model, n_seq=2)
    feed(context, A)
    state = context.save()
    for seq in (0, 1, 0):
        context.memory.copy(1 - seq, seq)
        context.restore(state, seq)
        assert error_after(context, A, seq) < TOLERANCE
    assert state.tokens == tuple(A)


def test_an_empty_state_empties_a_sequence(any_model, path):
    context = exact_context(any_model)
    context.save().write(path)
    feed(context, A)
    context.restore(pl.State.read(path))
    with pytest.raises(pl.InvalidArgumentError, match="no output"):
        context.logits()
    assert error_after(context, []) < TOLERANCE


def test_a_state_carries_its_own_last_row(any_model):
    context = exact_context(any_model, n_seq=3)
    feed(context, A, 0)
    context.memory.copy(0, 2)
    feed(context, B, 1)
    for seq, tokens in enumerate([A, B, A]):
        assert distance(context.save(seq).logits, fresh_logprobs(any_model, tokens)[0]) < TOLERANCE
    feed(context, B, 0, output="none")
    assert context.save(0).logits is None


def test_a_state_from_past_the_window_restores(path):
    model, tokens = pl.Model(tiny_model(KINDS["sliding"])), random_tokens(1100)
    context = exact_context(model, n_ctx=2048, n_seq=2, n_ubatch=64, swa_full=False)
    feed(context, tokens)
    assert context.memory.span(0).start > 0
    context.save().write(path)
    for target, seq in [(context, 1), (exact_context(model, n_ctx=1200, swa_full=True), 0)]:
        target.restore(pl.State.read(path), seq)
        assert error_after(target, tokens, seq) < TOLERANCE


@pytest.mark.parametrize(
    "settings",
    [{"cache_type": "f16"}, {"flash_attention": True}, {"rope_freq_base": 500}, {"causal": False}],
    ids=str,
)
def test_under_other_settings_the_tokens_are_read_again(model, path, settings):
    state_of(model, A, **settings).write(path)
    context = exact_context(model, n_ubatch=32)
    context.restore(pl.State.read(path))
    assert distance(context.logits(), fresh_logprobs(model, A)[0]) < TOLERANCE
    assert error_after(context, A) < TOLERANCE


def test_a_default_spelled_out_is_the_same_setting(model, steps):
    state = state_of(model, A, cache_type=None)
    steps.clear()
    exact_context(model, cache_type_k="f16", cache_type_v="f16").restore(state)
    assert steps == []


def test_under_other_weights_the_tokens_are_read_again(any_model, kind, path):
    state_of(pl.Model(tiny_model(KINDS[kind], seed=1)), A).write(path)
    context = exact_context(any_model)
    context.restore(state := pl.State.read(path))
    assert distance(state.logits, context.logits()) > STALE
    assert error_after(context, A) < TOLERANCE


def test_a_state_that_cannot_be_restored_leaves_the_sequence(model):
    context = exact_context(model, n_ctx=200, n_seq=2, cache_tokens=256)
    feed(context, A, 0)
    feed(context, B, 1)
    for error, message, state in [
        (pl.StateError, "architecture", state_of(pl.Model(tiny_model("gemma3")), A)),
        (pl.StateError, "vocabulary", state_of(pl.Model(tiny_model("llama", vocab="phi-3")), A)),
        (pl.ContextFullError, "n_ctx is 200", state_of(model, A * 3)),
        (pl.ContextFullError, "do not fit", state_of(model, A * 2)),
        (pl.InvalidArgumentError, "a State", "saved.state"),
    ]:
        with pytest.raises(error, match=message):
            context.restore(state, 1)
    assert error_after(context, A, 0) < TOLERANCE
    assert error_after(context, B, 1) < TOLERANCE


def add_embeddings(context):
    batch = pl.Batch(context)
    batch.add_embeddings(np.ones((2, N_EMBD)))
    context.decode(batch)


@pytest.mark.parametrize(
    "edit",
    [
        add_embeddings,
        lambda context: context.memory.shift(0, 3, start=50),
        lambda context: context.memory.divide(0, 2),
        lambda context: context.memory.remove(0, 10, 20),
    ],
)
def test_what_cannot_be_replayed_is_restored_but_not_written(model, path, edit):
    context = exact_context(model, n_seq=2)
    feed(context, A)
    edit(context)
    state = context.save()
    with pytest.raises(pl.StateError, match="restored but not written"):
        state.write(path)
    assert (state.tokens, list(path.parent.iterdir())) == (None, [])
    with pytest.raises(pl.StateError, match="no tokens to replay"):
        exact_context(model, cache_type="f16").restore(state)
    context.restore(state, 1)
    rows = [feed(context, B, seq) or context.logits() for seq in (0, 1)]
    assert distance(*rows) < TOLERANCE


def test_a_files_size_follows_the_tokens_used(model, path):
    def size(count, n_ctx):
        state_of(model, random_tokens(count), n_ctx=n_ctx).write(path)
        return path.stat().st_size

    assert size(100, 128) == size(100, 4096)
    cell_bytes = 2 * model.n_layer * N_EMBD * 4
    assert size(200, 4096) - size(100, 4096) == pytest.approx(100 * cell_bytes, rel=0.02)


def flipped(data, start):
    return (
        data[:start] + bytes(byte ^ 255 for byte in data[start : start + 64]) + data[start + 64 :]
    )


def test_any_damage_is_a_state_error(model, path):
    state_of(model, B).write(path)
    data = path.read_bytes()
    places = [0, 4, 8, 12, 43, 44, 48, 300, len(data) // 2, len(data) - 1]
    for damaged in [*(data[:at] for at in places), *(flipped(data, at) for at in places), data * 2]:
        path.write_bytes(damaged)
        with pytest.raises(pl.StateError, match=path.name):
            pl.State.read(path)


def test_another_kind_of_file_says_what_it_is(model, path):
    os.mkfifo(pipe := path.with_name("pipe"))
    stored.write(path, data_of(state_of(model, B)).to_stored("conversation"))
    for source, message in [
        (path, "holds a conversation, not a state"),
        (model.path, "not a pyllama state file"),
        (path.with_name("absent"), "No such file"),
        (path.parent, "not a regular file"),
        (pipe, "not a regular file"),
    ]:
        with pytest.raises(pl.StateError, match=message):
            pl.State.read(source)


def unpack(data):
    """Reads a file as docs/stored-files.md says to."""
    magic, version, checksum, length = struct.unpack_from("<8sI32sI", data)
    assert (magic, version) == (b"PYLLAMA\x1a", 1)
    assert checksum == hashlib.sha256(data[44:]).digest()
    header, offset, sections = json.loads(data[48 : 48 + length]), 48 + length, {}
    for name, size in header["sections"]:
        sections[name], offset = data[offset : offset + size], offset + size
    return header, sections


def pack(header, sections, version=1):
    header = {"sections": [[name, len(data)] for name, data in sections.items()]} | header
    body = struct.pack("<I", len(text := json.dumps(header).encode())) + text
    body += b"".join(sections.values())
    return struct.pack("<8sI32s", b"PYLLAMA\x1a", version, hashlib.sha256(body).digest()) + body


@pytest.fixture
def parts(model, path):
    state_of(model, B).write(path)
    header, sections = unpack(path.read_bytes())
    del header["sections"]
    return header, sections


def test_a_newer_format_asks_for_a_newer_release(path, parts):
    path.write_bytes(pack(*parts, version=2))
    with pytest.raises(pl.StateError, match="newer pyllama"):
        pl.State.read(path)


@pytest.mark.parametrize("blob", [b"", b"\0" * 64, slice(1000)])
def test_a_blob_that_the_engine_refuses_is_done_without(model, path, parts, blob):
    header, sections = parts
    sections["blob"] = sections["blob"][blob] if isinstance(blob, slice) else blob
    path.write_bytes(pack(header | {"unknown": 1}, {"unknown": b"later", **sections}))
    context = exact_context(model)
    context.restore(pl.State.read(path))
    assert error_after(context, B) < TOLERANCE


@pytest.mark.parametrize(
    ("header", "sections"),
    [
        ({}, {"tokens": b"\xff" * 280}),
        ({}, {"tokens": b"odd"}),
        ({}, {"logits": b"\0" * 8}),
        ({"sections": []}, {}),
        ({"sections": 5}, {}),
    ],
)
def test_nonsense_under_a_right_checksum_is_a_state_error(model, path, parts, header, sections):
    path.write_bytes(pack(parts[0] | header, parts[1] | sections))
    with pytest.raises(pl.StateError, match="damaged"):
        exact_context(model).restore(pl.State.read(path))


def test_writing_goes_through_a_link_and_keeps_the_mode(model, path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    state_of(model, B).write(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert pl.State.read(path).tokens == tuple(B)
    for nowhere in (path.parent, path.parent / "absent" / "file", path / "file"):
        with pytest.raises(pl.StateError, match="cannot write"):
            state_of(model, B).write(nowhere)


@pytest.mark.parametrize(
    ("on_limit", "outcome"), [("SIG_IGN", "File too large"), ("SIG_DFL", "killed")]
)
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(model, path, on_limit, outcome):
    script = f"""
        import os, resource, signal, sys, pyllama as pl
        state = pl.State.read(sys.argv[1])
        if os.fork() == 0:
            signal.signal(signal.SIGXFSZ, signal.{on_limit})
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
            try:
                state.write(sys.argv[2])
            except pl.StateError as error:
                print(error, flush=True)
            os._exit(0)
        print("killed" * os.WIFSIGNALED(os.wait()[1]))
    """
    state_of(model, A).write(newer := path.with_name("newer"))
    state_of(model, B).write(path)
    assert outcome in run_python(script, newer, path)
    assert pl.State.read(path).tokens == tuple(B)
    assert len(list(path.parent.iterdir())) == 2 + (outcome == "killed")


def test_a_file_of_version_1_opens_in_this_release():
    model = pl.Model(tiny_model("llama", vocab="test"))
    state = pl.State.read(TESTS / "fixtures" / "state-v1.bin")
    assert state.tokens == (7, 255, 0, 42)
    context = exact_context(model, cache_type="f16")
    context.restore(state)
    assert distance(context.logits(), fresh_logprobs(model, list(state.tokens))[0]) < STALE
    feed(context, [9])
    assert distance(context.logits(), fresh_logprobs(model, [*state.tokens, 9])[0]) < STALE
