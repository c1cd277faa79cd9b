"""`batch`: order, bad lines, and resuming."""

import io
import json
import os
import tracemalloc
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import wait_until
from tiny_lora import tiny_lora
from tiny_models import tiny_model

from pyllama.cli import text_files

OUT = Path("out.jsonl")
symlink = os.link if os.name == "nt" else os.symlink  # which takes a privilege there


def jsonl(*requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


def stored(key):
    return [json.loads(line).get(key) for line in OUT.read_text().splitlines()]


def test_results_are_in_order_and_exact(batch):
    texts = [f"{n} \x1b[2J\r\u202e\u2028" + "so on " * (9 - n % 10) for n in range(20)]
    requests = [
        {"id": f"q{n}", "prompt": "Hi", "choices": [text], "max_tokens": 90}
        for n, text in enumerate(texts)
    ]
    assert batch("--parallel", 2, "-o", OUT, stdin=jsonl(*requests)) == (0, "", "")
    assert stored("text") == texts
    assert stored("id") == [request["id"] for request in requests]
    assert stored("index") == list(range(20))


def test_each_form_of_request_equals_the_library(batch, llm):
    system, own, user = (
        {"role": role, "content": text}
        for role, text in [("system", "Be brief."), ("system", "Be long."), ("user", "Hi")]
    )
    requests = [{"prompt": "Hi"}, "Hi", {"messages": [user]}, {"messages": [own, user]}]
    biased = {"prompt": "Hi", "logit_bias": {"500": 100}, "logprobs": 1.0}
    flags = ["--system", "Be brief.", "--temperature", 0, "--cache-type", "f32"]
    *records, last = batch(*flags, stdin=jsonl(*requests, biased)).records
    brief, long = (llm.chat([m, user], temperature=0, max_tokens=2).text for m in (system, own))
    assert [record["text"] for record in records] == [brief, brief, brief, long]
    assert [entry["token"] for entry in last["logprobs"]] == [500, 500]
    (plain,) = batch("--complete", "--temperature", 0, "--format", "text", stdin="{Hi").records
    assert plain["text"] == llm.complete("{Hi", temperature=0, max_tokens=2).text


@pytest.mark.parametrize("spell", [str, lambda text: json.dumps({"prompt": text})])
def test_a_file_as_windows_saves_it_reads_the_same(batch, spell):
    first, second = map(spell, ["caf\u00e9", "two"])
    Path("clean").write_bytes(f"{first}\n{second}\n".encode())
    Path("messy").write_bytes(f"\ufeff\r\n{first}\r\n \t\r\n\r\n{second}".encode())
    clean = batch("clean", "--seed", 1, "--parallel", 1).records
    assert [record["prompt"] for record in clean] == ["caf\u00e9", "two"]
    assert batch("messy", "--seed", 1, "--parallel", 1).records == clean


@given(
    st.lists(st.text("ab \u00e9\u2028\x0c\x85", min_size=1).filter(str.strip)),
    st.sampled_from(["\n", "\r\n", "\r", "\n \n", "\r\n\ufeff"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_lines_are_the_same_however_they_were_saved(texts, end, encoding):
    file = io.BytesIO(end.join(texts).encode(encoding))
    assert [line.text for line in text_files.lines(file, encoding.removesuffix("-sig"))] == texts


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(cli, encoding):
    refusal = cli("batch", stdin="caf\u00e9\n".encode(encoding)).refusal
    assert "line 1 is not utf-8 text" in refusal


def test_a_line_past_the_limit_is_refused_after_those_before_it(batch, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_CHARACTERS", 20)
    assert "line 2 is over the limit" in batch("-o", OUT, stdin="Hi\n" + "x" * 99).refusal
    assert stored("prompt") == ["Hi"]


BAD_LINES = {
    b'{"prompt": "Hi"': "not valid JSON at column 16",
    b"[" * 100_000: "nested too deep",
    b"7": "an object or a string",
    b'{"prompt": null, "text": "Hi"}': "needs one of 'prompt' and 'messages', and has text",
    b'{"prompt": 7}': "prompt must be a str",
    b'{"prompt": "\\ud800"}': "lone surrogate",
    b'{"prompt": "\xff"}': "not utf-8 text",
    b'{"prompt": "Hi", "id": NaN}': "id must be",
    b'{"prompt": "Hi", "temprature": 1}': "did you mean 'temperature'",
    b'{"prompt": "Hi", "self": 1}': "self",
    b'{"prompt": "Hi", "max_tokens": -1}': "max_tokens must be",
    b'{"prompt": "Hi", "regex": "("}': "regex",
    b'{"prompt": "Hi", "schema": 3}': "schema",
    b'{"messages": [{"role": "cat", "content": "Hi"}]}': "role",
    b'{"prompt": "' + b"so on " * 200 + b'"}': "n_ctx is 128",
}


def test_with_keep_going_each_bad_line_is_reported_by_number(batch):
    Path("in.JSONL").write_bytes(b"\n\n".join([b'"Hi"', *BAD_LINES, b'"Bye"']))
    outcome = batch("in.JSONL", "-o", OUT, "--keep-going")
    *complaints, _cut, summary = outcome.err.splitlines()
    assert (outcome.status, summary) == (1, "pyllama: 15 of 17 rows failed")
    for index, (complaint, cause) in enumerate(zip(complaints, BAD_LINES.values(), strict=True)):
        assert complaint.startswith(f"pyllama: line {2 * index + 3}")
        assert cause in complaint
    assert [bool(error) for error in stored("error")] == [False, *[True] * 15, False]
    assert batch("in.JSONL", "-o", OUT).err.endswith(summary + "\n")


def test_it_stops_at_a_bad_line_and_carries_on_once_that_is_mended(batch):
    assert "line 3: " in batch("-o", OUT, stdin='{"prompt": "a"}\n\n{oops}\n"c"').refusal
    assert stored("prompt") == ["a"]
    assert batch("-o", OUT, stdin='{"prompt": "a"}\n"b"\n"c"').status == 0
    assert stored("prompt") == ["a", "b", "c"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_holds_requests(batch, indent):
    stdin = json.dumps([{"prompt": "Hi", "choices": ["a"]}, "Ho"], indent=indent)
    first, second = batch(stdin=stdin).records
    assert (first["text"], second["prompt"]) == ("a", "Ho")


def test_a_tilde_that_the_shell_has_left_means_home(batch, monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    Path("in").write_text("a")
    assert batch("~/in", f"--output=~/{OUT}").status == 0
    assert stored("prompt") == ["a"]


def test_a_bad_flag_is_not_blamed_on_the_lines(batch):
    assert "--top-p must be" in batch("--top-p", 2, "--keep-going", stdin="a\nb").refusal


def test_a_killed_run_resumes_with_none_lost_or_doubled(batch, tiny, pyllama_command):
    prompts = [f"Number {n}" for n in range(30)]
    command = [*pyllama_command, "batch", *tiny, "-n", "2", "--parallel", "1", "-o", OUT]
    with Popen(command, stdin=PIPE) as child:
        child.stdin.write("\n".join([*prompts[:20], ""]).encode())  # and then it waits for more
        child.stdin.flush()
        try:
            wait_until(lambda: OUT.exists() and OUT.read_bytes().count(b"\n") >= 5, 120)
            symlink(OUT, "alias")
            assert "another batch is writing" in batch("-o", "alias", stdin="Hi").refusal
        finally:
            child.kill()
    whole, _, torn = OUT.read_bytes()[:-30].rpartition(b"\n")
    OUT.write_bytes(whole + b"\n" + torn)
    assert batch("-o", OUT, stdin="\n".join(prompts)).status == 0
    assert stored("prompt") == prompts
    assert OUT.read_bytes().startswith(whole)


def test_a_file_that_is_cut_anywhere_resumes_to_the_same(batch):
    flags = ["-o", OUT, "--temperature", 0]
    batch(*flags, stdin="a\nb\na\n")
    end = (whole := OUT.read_bytes()).index(b"\n")
    for cut in (0, 3, end, end + 1, end + 5, len(whole) - 1, len(whole)):
        OUT.write_bytes(whole[:cut])
        assert batch(*flags, stdin="a\nb\na\n").status == 0
        assert (OUT.read_bytes(), list(Path().iterdir())) == (whole, [OUT])


def test_the_zeros_that_a_power_cut_leaves_are_written_over(batch):
    flags = ["-o", OUT, "--temperature", 0]
    batch(*flags, stdin="a\nb\n")
    first, second = OUT.read_bytes().splitlines(keepends=True)
    OUT.write_bytes(first + bytes(len(second)))
    assert batch(*flags, stdin="a\nb\n").status == 0
    assert OUT.read_bytes() == first + second


def test_a_field_that_someone_has_added_is_not_lost(batch):
    batch("-o", OUT, stdin="a")
    OUT.write_text(jsonl(json.loads(OUT.read_text()) | {"verdict": "good"}))
    assert "line 1 of out.jsonl is not" in batch("-o", OUT, stdin="a\nb").refusal
    assert stored("verdict") == ["good"]


def test_it_will_not_resume_the_output_of_another_job(batch):
    batch("-o", OUT, stdin="a\nb\n")
    OUT.write_bytes(before := OUT.read_bytes() + b'{"index": 2, "torn')
    for more, stdin, cause in [
        ([], "A\n\nB\n", "another input"),
        ([], "", "another input"),
        (["--seed", 1], "a\nb\n", "other options"),
        (["--lora", tiny_lora()], "a\nb\n", "other options"),
        (["-m", tiny_model("llama", seed=1)], "a\nb\n", "another model"),
    ]:
        assert cause in batch("-o", OUT, *more, stdin=stdin).refusal
        assert OUT.read_bytes() == before


@pytest.mark.parametrize(
    "text",
    [
        b"my notes",
        b"\n",
        b'{"index": 0, "mine": 1}\n',
        b'{"index": 0, \n',
        bytes(99) + b"x",
        b'{"index": 0, "error": "", "digest": "\\ud800-0"}\n',
    ],
)
def test_it_will_not_touch_a_file_that_is_no_output(batch, text):
    OUT.write_bytes(text)
    assert "not what a batch writes" in batch("-o", OUT, stdin="a").refusal
    assert (OUT.read_bytes(), list(Path().iterdir())) == (text, [OUT])


def test_it_never_writes_to_its_input(batch, monkeypatch):
    Path("in").write_text("a\n")
    os.link("in", "hard")
    symlink("in", "soft")
    for name in ("in", "hard", "soft"):
        assert "the output is the input" in batch("in", "-o", name).refusal
    with Path("in").open("a") as appended, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", appended)
        assert "the output is the input" in batch("in").refusal
    assert Path("in").read_text() == "a\n"


def test_memory_does_not_grow_with_the_input(batch):
    line = json.dumps({"prompt": "Hi", "id": "x" * 50_000, "max_tokens": 0}) + "\n"
    Path("in").write_text(line * 300)
    batch(stdin="Hi")
    tracemalloc.start()
    try:
        assert batch("in", "-o", OUT, "--complete", "--parallel", 1).status == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(stored("index")) == 300
    assert peak < 150 * len(line)
