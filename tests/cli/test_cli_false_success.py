"""A command that exits with 0 has done what it was asked, with all that it was given."""

import functools
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from encoders.tiny_heads import bert_file
from support import TESTS
from tiny_lora import tiny_lora
from tiny_models import CHATML, tiny_model

import pyllama as pl
from pyllama.cli.batching.results_file import ResultsFile
from pyllama.cli.chat_session import Session

OUT = Path("out.jsonl")
SCHEMA = {"type": "array", "items": {"const": "so on and so on"}, "minItems": 3, "maxItems": 3}


@pytest.fixture
def batch(batch):
    return functools.partial(batch, "-o", OUT)


def stored(key):
    return [json.loads(line).get(key) for line in OUT.read_text().splitlines()]


def test_an_answer_with_no_value_is_a_failure(cli, tiny, batch):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    flags = ["--schema", "schema.json", "--n-ctx", 512]
    outcome = batch(*flags, stdin="a\nb")
    assert outcome.status == 1
    assert "2 of 2 answers were cut off" in outcome.err
    assert all(stored("error"))
    assert cli("run", *tiny, *flags, "-n", 2, "a").status == 1
    assert cli("run", *tiny, *flags, "-n", 99, "a").status == 0


def test_plain_answers_that_are_cut_are_counted(batch):
    outcome = batch("--temperature", 0, stdin="a\nb")
    assert (outcome.status, outcome.err.count("2 of 2 answers were cut off")) == (0, 1)


@pytest.mark.parametrize("flag", ["--template", "--lora"])
def test_it_will_not_resume_once_a_file_that_shapes_the_answers_is_edited(batch, flag):
    data = CHATML.encode() if flag == "--template" else tiny_lora().read_bytes()
    (file := Path("given.jinja" if flag == "--template" else "given.gguf")).write_bytes(data)
    assert batch(flag, file, stdin="a").status == batch(flag, file, stdin="a\nb").status == 0
    file.write_bytes(data + b"!" if flag == "--template" else data[:-4] + bytes(4))
    assert "other options" in batch(flag, file, stdin="a\nb\nc").refusal


@pytest.mark.parametrize(
    ("meddle", "cause"),
    [
        (lambda: Path("in").write_text("x\ny\nzz\n"), "in has changed while it was being read"),
        (OUT.unlink, "was deleted or changed"),
        (lambda: OUT.write_text(""), "was deleted or changed"),
    ],
)
def test_it_notices_meddling(batch, monkeypatch, meddle, cause):
    add = ResultsFile.add
    monkeypatch.setattr(ResultsFile, "add", lambda *given: (add(*given), meddle()))
    Path("in").write_text("a\nb\nc\n")
    assert cause in batch("in").refusal


def test_a_second_writer_is_refused_under_any_name(batch, tiny, cli, monkeypatch):
    add, refusals = ResultsFile.add, []

    def add_and_try_another(*given):
        add(*given)
        os.link(OUT, "hard")
        refusals.append(cli("batch", *tiny, "-o", "hard", stdin="a").refusal)

    monkeypatch.setattr(ResultsFile, "add", add_and_try_another)
    assert batch(stdin="a").status == 0
    assert refusals == ["pyllama: another batch is writing hard\n"]


def test_a_line_that_failed_is_run_once_it_is_mended(batch):
    assert batch("--keep-going", "--format", "jsonl", stdin='"a"\n{oops\n"c"').status == 1
    first, _, third = OUT.read_text().splitlines()
    OUT.chmod(0o600)
    assert batch("--format", "jsonl", stdin='"a"\n"b"\n"c"\n"d"').status == 0
    assert (stored("prompt"), stored("index")) == (list("abcd"), [0, 1, 2, 3])
    assert OUT.read_text().splitlines()[::2] == [first, third]
    assert stat.S_IMODE(OUT.stat().st_mode) == 0o600


def test_an_output_of_the_first_release_resumes(batch):
    before = Path(shutil.copyfile(TESTS / "fixtures" / "batch-v1.jsonl", OUT)).read_text()
    flags = ["--system", "Be brief.", "--temperature", 0]
    assert "other options" in batch(stdin="One\nŁódź\nThree").refusal
    assert batch(*flags, stdin="One\nŁódź\nThree").status == 0
    assert stored("prompt") == ["One", "Łódź", "Three"]
    assert OUT.read_text().startswith(before)
    OUT.write_text(before)
    assert batch(*flags, "-n", 3, stdin="One\nŁódź").status == 0
    assert [usage["completion_tokens"] for usage in stored("usage")] == [3, 3]


def test_the_first_release_wrote_json_lines_under_any_name(batch):
    before = Path(shutil.copyfile(TESTS / "fixtures" / "batch-v1.jsonl", "o.csv")).read_text()
    flags = ["--system", "Be brief.", "--temperature", 0, "-o", "o.csv"]
    assert batch(*flags, stdin="One\nŁódź\nThree").status == 0
    assert json.loads(Path("o.csv").read_text().removeprefix(before))["prompt"] == "Three"


def test_a_row_names_no_file(batch):
    Path("note.txt").write_text("{{ 'a private note' }}")
    row = json.dumps({"prompt": "Hi", "template": "note.txt"})
    assert "template" in batch(stdin=row).refusal
    assert batch(stdin=json.dumps({"prompt": "Hi", "template": CHATML})).status == 0


def test_a_file_is_not_taken_for_what_it_is_not(cli, batch):
    Path("t.XLSX").touch()
    Path("texts").write_text(json.dumps(["tide", "gate"], indent=1))
    Path("sentences.txt").write_text("tide\n")
    embed = ["embed", "-m", bert_file(), "--json"]
    assert "t.XLSX is a workbook" in batch("t.XLSX").refusal
    assert "is a table" in batch(stdin='id,text\n1,"a\nb"').refusal
    assert len(cli(*embed, stdin="Tide, gate\n1,000 gulls").records) == 2
    assert "pass -i ./texts" in cli(*embed, "./texts").refusal
    assert [each["text"] for each in cli(*embed, "-i", "texts").records] == ["tide", "gate"]
    assert "pass -i sentences.txt" in cli(*embed, "sentences.txt").refusal
    assert len(cli(*embed, "-i", "texts", "--format", "text").records) == 4


def test_run_reads_every_input_and_the_pipe(cli, tiny):
    def answer(*given, **streams):
        [record] = cli(
            "run", *tiny, "-n", 4, "--temperature", 0, "--json", *given, **streams
        ).records
        return record["text"], record["usage"]["prompt_tokens"]

    Path("a").write_text("First")
    Path("b").write_text("Second")
    assert answer("Sum", "-i", "a", "-i", "b") == answer("Sum\n\nFirst\n\nSecond")
    assert answer("Sum", stdin="First") == answer("Sum\n\nFirst") != answer("Sum")
    assert answer("-", "-i", "a", stdin="Sum") == answer("Sum\n\nFirst")


@pytest.mark.parametrize(
    ("inputs", "texts"),
    [(["-i", "a"], ["tide", "gate"]), (["-i", "a", "-i", "-"], ["gate", "tide"])],
)
def test_a_dash_reads_the_pipe_once_beside_other_inputs(cli, inputs, texts):
    Path("a").write_text("gate")
    records = cli("embed", "-m", bert_file(), "--json", "-", *inputs, stdin="tide").records
    assert [record["text"] for record in records] == texts


def test_two_chats_do_not_erase_each_others_turns(llm, tmp_path, capsys):
    llm.conversation().save(path := tmp_path / "talk")
    first, second = (Session(llm, None, {"max_tokens": 1}, as_json=True) for _ in range(2))
    for line in (f"/load {path}", "Hi"):
        first.take(line)
        second.take(line)
    first.take(f"/save {path}")
    with pytest.raises(pl.InvalidArgumentError, match="changed by another program"):
        second.take(f"/save {path}")
    first.take(f"/save {path}")


def test_what_is_dropped_from_the_prompt_stays_in_the_file(cli, tiny, llm):
    assert cli("chat", *tiny, "--n-ctx", 512, "-n", 2, stdin="Go on\n" * 8 + "/save x").status == 0
    before = llm.load_conversation("x").messages
    outcome = cli("chat", *tiny, "--n-ctx", 64, "-n", 2, "--load", "x", stdin="More\n/save x")
    assert "no longer sees the oldest" in outcome.err
    assert llm.load_conversation("x").messages[:-2] == before


def test_replacing_a_file_keeps_its_mode(llm, tmp_path):
    for write in (
        lambda path: pl.quantize(tiny_model("llama", vocab="test"), path, "Q8_0"),
        lambda path: llm.save_state(path, "Hi"),
        llm.conversation().save,
    ):
        (path := tmp_path / "private.gguf").touch()
        path.chmod(0o600)
        write(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
