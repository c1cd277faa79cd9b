"""The examples that need only Python and a C compiler."""

import codecs
import os
import shlex
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from scripted import scripted
from support import EXACT, SMOLLM, TOLERANCE, UPSTREAM, fresh_logprobs, needs_torch
from tiny_models import KINDS, tiny_model

import pyllama as pl
from pyllama.llm.runner import Runner


def test_the_manual_lists_every_example(examples):
    page = (examples.parent / "docs/guides/examples.md").read_text("utf-8")
    names = [path.name for path in examples.iterdir() if path.is_file()]
    assert names and [name for name in names if f"`examples/{name}`" not in page] == []


# Beam search


def plain_beam_search(model, prompt, width, steps):
    """Reads each beam afresh at every step, and weighs every token."""
    beams = [(0.0, [])]
    for _ in range(steps):
        candidates = []
        for total, tokens in beams:
            if tokens and tokens[-1] in model.vocab.end_tokens:
                candidates.append((total, tokens))
                continue
            [row] = fresh_logprobs(model, prompt + tokens).tolist()
            candidates += [(total + logprob, [*tokens, token]) for token, logprob in enumerate(row)]
        beams = sorted(candidates, reverse=True)[:width]
    return beams


@pytest.fixture
def beam_search(load, monkeypatch):
    search, context = load("beam_search").beam_search, pl.Context
    monkeypatch.setattr(pl, "Context", lambda model, **sizes: context(model, **sizes | EXACT))
    return search


def assert_same(beams, expected):
    assert [beam.tokens for beam in beams] == [tokens for _, tokens in expected]
    ours, theirs = [beam.logprob for beam in beams], [total for total, _ in expected]
    assert np.allclose(ours, theirs, atol=5 * TOLERANCE)


def test_beam_search_agrees_with_one_that_keeps_no_memory(beam_search, kind):
    with pl.Model(tiny_model(KINDS[kind], vocab="test")) as model:
        prompt = list(range(10, 30))
        assert_same(beam_search(model, prompt, 4, 6), plain_beam_search(model, prompt, 4, 6))


def test_a_beam_that_ends_keeps_its_place(beam_search):
    prompt = list(range(10, 30))
    with pl.Model(tiny_model("llama", vocab="test")) as model:
        end = beam_search(model, prompt, 3, 2)[0].tokens[-1]
    ending = tiny_model("llama", vocab="test", metadata={"tokenizer.ggml.eos_token_id": end})
    with pl.Model(ending) as model:
        beams = beam_search(model, prompt, 3, 5)
        assert beams[0].tokens[-1] == end and len(beams[0].tokens) < len(beams[-1].tokens)
        assert_same(beams, plain_beam_search(model, prompt, 3, 5))


def test_a_wide_search_within_a_grammar_is_exhaustive(beam_search, model):
    """Every way to spell each text, and then to end it."""
    texts, vocab, prompt = [b"on", b"no", b"not"], model.vocab, list(range(310, 320))
    pieces = {t: p for t, p in enumerate(vocab.pieces()) if p and any(p in text for text in texts)}

    def spellings(total, tokens, text):
        [row] = fresh_logprobs(model, prompt + tokens)
        if text in texts:
            yield from ((total + row[end], [*tokens, end]) for end in vocab.end_tokens)
        for token, piece in pieces.items():
            if any(each.startswith(text + piece) for each in texts):
                yield from spellings(total + row[token], [*tokens, token], text + piece)

    expected = sorted(spellings(0, [], b""), reverse=True)
    assert len(expected) > 20
    assert_same(beam_search(model, prompt, len(expected), 4, 'root ::= "on" | "no" "t"?'), expected)


def test_beam_search_prints_the_likeliest_first(run):
    lines = run("beam_search", SMOLLM, "The capital of France is", "--width=3", "--steps=2")
    logprobs = [float(line.split()[0]) for line in lines]
    assert len(lines) == 3 and logprobs == sorted(logprobs, reverse=True) and "Paris" in lines[0]


@needs_torch
def test_beam_search_agrees_with_transformers(beam_search):
    import torch
    from transformers import AutoModelForCausalLM

    with pl.Model(f"{SMOLLM}:F32") as model:
        prompt = model.vocab.encode("The lighthouse keeper opened the door and")
        beams = beam_search(model, prompt, 3, 6)
    found = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).generate(
        torch.tensor([prompt]),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=6,
        length_penalty=0.0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    continuations = found.sequences[:, len(prompt) :].tolist()
    assert_same(beams, list(zip(found.sequences_scores.tolist(), continuations, strict=True)))


# Documents, extraction and tools


def test_a_question_is_answered_from_the_right_document(run, tmp_path):
    (tmp_path / "island").mkdir()
    ferry = "Crossings\r\n\r\nThe ferry to Skerry leaves at 6:40 from the north pier.\r\n"
    (tmp_path / "island" / "FERRY.TXT").write_bytes(codecs.BOM_UTF8 + ferry.encode())
    (tmp_path / "bread.md").write_text("Bake the loaf for 35 minutes.")
    (tmp_path / "cafe.md").write_text("The café on the pier opens at 9:15.", "utf-8")
    (tmp_path / "apples.txt").write_text("Prune apple trees in winter.")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8")

    *answer, sources = run("ask_documents", SMOLLM, tmp_path, "What time does the boat leave?")
    assert "6:40" in " ".join(answer)
    assert sources.startswith(f"Sources: island{os.sep}FERRY.TXT, ") and sources.count(",") == 2


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "no .txt or .md file"), ("Hi".encode("utf-16"), "not UTF-8")]
)
def test_a_folder_that_cannot_be_read_is_named(run, tmp_path, content, message):
    (tmp_path / "notes.txt").write_bytes(content)
    [line] = run("ask_documents", SMOLLM, tmp_path, "Why?", status=1)
    assert message in line and str(tmp_path) in line


def test_bookings_are_extracted(run):
    first, second = run(
        "extract",
        SMOLLM,
        "My name is Ada. I would like a table for 4 guests on Friday.",
        "My name is Omar. Please book 2 guests for Sunday.",
    )
    assert first == "Booking(name='Ada', guests=4, day='Friday')"
    assert second == "Booking(name='Omar', guests=2, day='Sunday')"


def test_the_assistants_tools_are_run(run, monkeypatch):
    template = (UPSTREAM / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text("utf-8")
    markers = dict.fromkeys(["<think>", "</think>", "<tool_call>", "</tool_call>"], "user")
    call = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
    replies = scripted(
        call % ("add_days", '{"start": "2024-02-20", "days": 10}'),
        call % ("weekday", '{"day": "2024-03-01"}'),
        "On a Friday.",
    )
    monkeypatch.setattr(Runner, "start", replies)
    model = tiny_model("llama", template=template, extra_tokens=markers)
    lines = run("tool_assistant", model, "What day is ten days after 20 February 2024?")
    assert [line.split()[1] for line in lines[:4]] == [
        "add_days",
        '"2024-03-01"',
        "weekday",
        "Friday",
    ]
    assert lines[4:] == ["On a Friday."]


# C


@pytest.mark.skipif(not sysconfig.get_config_var("Py_ENABLE_SHARED"), reason="it needs a libpython")
def test_a_c_program_embeds_python_and_gets_an_answer(examples, tmp_path):
    folder, version = sysconfig.get_config_vars("LIBDIR", "LDVERSION")
    command = [*shlex.split(os.environ.get("CC", "cc")), "-Wall", "-Wextra", "-Werror"]
    command += [examples / "ask_from_c.c", "-o", "ask", f"-I{sysconfig.get_path('include')}"]
    command += [f"-L{folder}", f"-Wl,-rpath,{folder}", f"-lpython{version}"]
    subprocess.run(command, check=True, cwd=tmp_path)

    def ask(model):
        command = ["./ask", sys.executable, model, "What is the capital of France?"]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=200)

    answered, failed = ask(pl.inspect(SMOLLM).path), ask("absent.gguf")
    assert (answered.returncode, answered.stderr) == (0, "") and "Paris" in answered.stdout
    assert failed.returncode == 1 and "ModelError" in failed.stderr
