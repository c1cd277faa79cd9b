"""Tables in and out, against Python's csv, pandas and numpy, and what a second run costs."""

import csv
import datetime
import gzip
import io
import itertools
import json
import re
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from encoders.tiny_heads import bert_file, bert_head_file
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pyllama as pl
from pyllama.cli.encoding import work
from pyllama.cli.tables import reading, writing

ROWS = [
    {"id": "007", "subject": "Caf\u00e9; {body}", "body": 'It said "no",\n\nand stopped'},
    {"id": "-5", "subject": "=1+1", "body": "rain"},
]
SCHEMA = {
    "type": "object",
    "properties": {"subject": {"const": "@x"}, "tags": {"const": [1]}, "error": {"const": 2}},
    "required": ["subject", "tags", "error"],
    "additionalProperties": False,
}


def read(data, name=None, wanted=(), layout=None):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    file.name = name
    return list(reading.read(file, "utf-8", layout, wanted).rows)


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def table(name):
    if name.endswith(".parquet"):
        return pd.read_parquet(name).to_dict("records")
    if name.endswith(".json"):
        return json.loads(Path(name).read_text())
    if name.endswith(".jsonl"):
        return list(map(json.loads, Path(name).read_text().splitlines()))
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if name.endswith("tsv") else ","))


@pytest.fixture
def asked(monkeypatch):
    """Each text that reaches a model."""
    said, chat, embed = [], pl.LLM._chat, pl.Embedder.embed

    def chatting(llm, messages, options):
        said.append(messages if isinstance(messages, str) else messages[-1]["content"])
        return chat(llm, messages, options)

    monkeypatch.setattr(pl.LLM, "_chat", chatting)
    monkeypatch.setattr(
        pl.Embedder, "embed", lambda self, texts, **k: said.extend(texts) or embed(self, texts, **k)
    )
    return said


CELLS = st.text('ab,;\t"\n \u00e9{}')


@settings(max_examples=300)
@given(
    st.integers(1, 3).flatmap(
        lambda n: st.lists(st.lists(CELLS, min_size=n, max_size=n), min_size=1)
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(
        [[], [["Tickets, May"]], [["Tickets", "", ""], ["", "", ""]], [[], ["A"], ["B"]]]
    ),
    st.sampled_from(["", "\ufeff"]),
)
@example([["a"]], ",", "\n", [["Tickets", "", ""], ["", "", ""]], "")
def test_a_table_reads_the_same_however_it_was_saved(rows, delimiter, end, title, mark):
    header = ["Body", "id", "note"][: len(rows[0])]
    text = as_csv([*title, header, [], *rows], delimiter=delimiter, lineterminator=end)
    filled = [dict(zip(header, row, strict=True)) for row in rows if "".join(row).strip()]
    assert [(row.cells, row.problem) for row in read(mark + text, "t.CSV", ["body"])] == [
        (cells, None) for cells in filled
    ]


@given(
    st.lists(st.dictionaries(CELLS, CELLS | st.integers() | st.just("x" * 5000))),
    st.sampled_from([None, 1]),
)
def test_an_array_reads_as_json_does(rows, indent):
    assert [row.cells for row in read(json.dumps(rows, indent=indent), "t.json")] == rows


def test_looser_habits_are_read():
    assert [row.cells for row in read("sep=|\na|b\n1,5|2\n", "t.csv")] == [{"a": "1,5", "b": "2"}]
    assert read('a, b\n1, "2, 3"\n', "t.csv")[0].cells == {"a": "1", "b": "2, 3"}
    unquoted = read('a\tb\n"Hi" she said\t1\n"open\t2\nc\t3\n', "t.tsv")
    assert [row.cells["a"] for row in unquoted] == ['"Hi" she said', '"open', "c"]
    assert [row.cells for row in read("text\nHello, world\n", "t.csv")] == [
        {"text": "Hello, world"}
    ]


def test_columns_with_the_same_name_or_none_pass_through():
    [row] = read("Key,Label,Label,Label.1,Label\nk,a,b,c,d\n", "t.csv", ["key"])
    assert row.cells == {"Key": "k", "Label": "a", "Label.2": "b", "Label.1": "c", "Label.3": "d"}
    assert [(row.cells, row.problem) for row in read("a,b,,\n1,2,,mine\n3,4,,\n", "t.csv")] == [
        ({"a": "1", "b": "2", "column 4": "mine"}, None),
        ({"a": "3", "b": "4"}, None),
    ]


def test_a_text_that_holds_its_columns_name_is_no_header():
    texts = ["Fine", "I like it; text"]
    rows = read("\n".join(["text", *texts]), "t.csv", ["text"])
    assert [row.cells["text"] for row in rows] == texts
    assert read("Text\nid,text\n1,a", "t.csv", ["text"])[0].cells == {"id": "1", "text": "a"}


def test_what_pandas_leaves_in_json_is_not_taken_for_text(batch, asked):
    frame, flags = pd.DataFrame({"id": [1, 2], "n": [0.5, None]}), ["--prompt", "Say {n}"]
    assert 'orient="records"' in batch(*flags, stdin=frame.to_json()).refusal
    assert batch(*flags, stdin=json.dumps(frame.to_dict("records"))).status == 0
    assert batch(*flags, stdin='{"n": [1]}\n{"n": [2]}').status == 0
    assert asked == ["Say 0.5", "Say ", "Say [1]", "Say [2]"]


@pytest.mark.parametrize(
    ("name", "data", "flags", "cause"),
    [
        ("t.csv", "Tickets\nid;body\n1;a\n", [], "line 1 of t.csv seems to be a title"),
        ("t.csv", "Tickets,\nid,body\n1,a\n", [], "seems to be a title"),
        ("t.csv", "id,body\n1,a\n", [], "'id', 'body': choose one with --column"),
        ("t.csv", "id,body\n1,a\n", ["--column", "text"], "no column 'text', only 'id', 'body'"),
        ("t.csv", "body,body\n1,a\n", ["--column", "Body"], "'body' twice"),
        ("t.csv", "Tickets\nTicket (no.),Why?\n1,a\n", [], "seems to be a title"),
        ("t.txt", ",id,body\n0,1,a\n", [], "'column 1', 'id', 'body': choose one"),
        ("t.csv", "id,body,\n1,a,b,\n", ["--column", "body"], "line 2: it has 4 cells"),
        ("t.csv.gz", gzip.compress(b"body\na", mtime=0), [], "compressed"),
        ("t.csv", 'id,body\n\n1,"a\n2,b\n', ["--column", "body"], "line 3 has a quote"),
        ("t.csv", "id,body\n1,a,b\n", ["--column", "body"], "line 2: it has 3 cells"),
        ("t.csv", "id,body\n1,a\nb\n", ["--column", "body"], "line 3: it has 1 cell,"),
        ("t.csv", b"id,body\n1,caf\xe9\n", ["--column", "body"], "line 2 is not utf-8"),
        ("t.csv", "id,body\n1,a".encode("utf-16"), [], "not utf-8"),
        ("t.json", '["a", {"b": }]', [], "item 2 is not valid JSON"),
        ("t.json", '["a"] ["b"]', [], "goes on after its array"),
        ("t.jsonl", '{"body": "a"}\n{"b": 1}', [], "line 2: it has no column 'body'"),
        ("t.json", '{"id": {"0": 1}, "body": {"0": "a"}}', ["--column", "body"], "by columns"),
        ("t.json", '{"id": [1, 2], "body": ["a", "b"]}', ["--column", "body"], "by columns"),
        ("t.json", '{"n": 1, "data": [{"body": "a"}]}', ["--column", "data"], "'data' is a list"),
        ("t.parquet", "id,body\n", [], "cannot be read as Parquet"),
    ],
)
def test_a_fault_is_named(cli, name, data, flags, cause):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    assert cause in cli("embed", "-m", bert_file(), "-i", name, "-o", "v.npy", *flags).refusal
    assert list(Path().iterdir()) == [Path(name)]


def test_every_format_asks_the_same_and_passes_its_columns_on(batch, asked):
    frame = pd.DataFrame(ROWS)
    frame.to_csv("t.csv", sep=";", index=False)
    frame.to_csv("t.tsv", sep="\t", index=False)
    frame.to_json("t.json", orient="records")
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_parquet("t.parquet")
    for file in Path().iterdir():
        asked.clear()
        records = batch(file, "--prompt", r'{Subject}\n{body} {{x}} {"a": 1}').records
        assert asked == [f'{row["subject"]}\n{row["body"]} {{x}} {{"a": 1}}' for row in ROWS]
        assert [{name: record[name] for name in ROWS[0]} for record in records] == ROWS


@pytest.mark.parametrize("name", ["o.csv", "o.tsv", "o.json", "o.parquet"])
def test_a_schemas_fields_become_columns_and_never_formulas(batch, name):
    pd.DataFrame(ROWS).to_csv("t.csv", index=False)
    flags = ["--column", "body", "--schema", json.dumps(SCHEMA), "-n", 99, "--n-ctx", 512]
    assert batch("t.csv", "-o", name, *flags) == (0, "", "")
    first, second = table(name)
    assert list(first) == [
        *["id", "input_subject", "body", "subject", "tags", "value_error"],
        *["text", "finish_reason", "error"],
    ]
    assert (first["id"], first["body"], second["id"]) == ("007", ROWS[0]["body"], "-5")
    is_text = name.endswith("sv")
    guard = "'" * is_text
    assert (second["input_subject"], second["subject"]) == (guard + "=1+1", guard + "@x")
    assert (str(first["tags"]), first["value_error"]) == ("[1]", "2" if is_text else 2)


@pytest.mark.parametrize(
    ("prompt", "filled"),
    [
        ('{"a": {"b": 1}} {x}', '{"a": {"b": 1}} {y}'),
        ('{{"a": {{"b": {x}}}}} {"c": {"d": 2}}', '{"a": {"b": {y}}} {"c": {"d": 2}}'),
        (r'{"a": {x}}\\n{x}{y}\d', '{"a": {y}}\\n{y}\\t\\d'),
    ],
)
def test_a_prompt_keeps_its_json_and_formats_no_cell(batch, asked, prompt, filled):
    assert batch("--prompt", prompt, stdin="x,y\n{y},\\t").status == 0
    assert asked == [filled]


def test_a_pipe_is_a_table_if_a_flag_names_a_column(batch, asked):
    assert "header on line 2" in batch("--column", "text", stdin='Notes\ntext\n"a, b"').err
    assert batch("--prompt", "Say {text}", stdin="c\nd, e").status == 0
    assert asked == ["a, b", "Say c", "Say d, e"]


def written(kind, *rows):
    with tempfile.NamedTemporaryFile() as file:
        with closing(writing.opened(kind, file, [], [], {}, 0)) as writer:
            for first, second in rows:
                writer.add({"=a": first}, {"b": second})
            writer.finish()
        file.seek(0)
        return file.read().decode("utf-8-sig")


def parted(text, delimiter):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


RISKY = st.lists(st.sampled_from([*'a1=+-@,;\t"\r\n ', "- ", "f(x)", "cmd|x"])).map("".join)


@settings(max_examples=200)
@given(st.tuples(RISKY, RISKY), st.sampled_from(["csv", "tsv"]))
def test_no_cell_is_a_formula_even_where_any_delimiter_parts_cells(cells, kind):
    def bare(text):
        return re.sub("[;\t]", ",", text).replace(" ", "")

    header, row = parted(re.sub("[;\t]", ",", written(kind, cells)), ",")
    assert header == ["'=a", "b"]
    assert [bare(cell).removeprefix("'") for cell in row] == list(map(bare, cells))
    assert [cell for cell in row if re.match(r"\s*([=@]\s*\S|[+-].*[a=+@])", cell)] == []


@settings(max_examples=300)
@given(st.lists(st.tuples(RISKY, RISKY), max_size=2))
@example([("1", "a;=cmd|x"), ("2", 'a;"@f(x)'), ("3", "a\n+f(x)")])
@example([("-1", "1+f(x)"), ("a\n- a", "+f(x)")])
def test_no_cell_calls_anything_where_only_semicolons_part_cells(rows):
    for cell in itertools.chain.from_iterable(parted(written("csv", *rows), ";")):
        is_broken = re.match(r'[=+\-@][\d.,]*,"?', cell) and not re.match(r'[^"]*[(|]', cell)
        is_list_item = re.fullmatch(r"- [a-z][^(|]*", cell)
        assert is_broken or is_list_item or not re.match(r"[=+\-@]\s*[^\s,]", cell)


def test_ordinary_text_is_written_exactly():
    rows = [["-5", "Steps:\n- Log in\n- **Pay**, twice; then wait"], ["a; b", "[0.5, -1]\n-\n"]]
    assert parted(written("csv", rows[0]), ",")[1:] == rows[:1]
    assert parted(written("tsv", *rows), "\t")[1:] == rows
    assert parted(written("csv", ["a;=b", "c"]), ",")[1] == ["a; =b", "c"]


def test_a_field_that_the_schema_does_not_name_is_no_column(batch):
    schema = {"properties": {"a": {}}, "required": ["a"], "const": {"a": 1, "prompt": 2}}
    flags = ["--schema", json.dumps(schema), "-n", 99, "--n-ctx", 512]
    assert batch("-o", "o.csv", *flags, stdin="Hi").status == 0
    [row] = table("o.csv")
    assert list(row) == ["prompt", "a", "text", "finish_reason", "error"]
    assert (row["prompt"], json.loads(row["text"])) == ("Hi", schema["const"])


def test_parquet_keeps_its_types(batch):
    frame = pd.DataFrame({"prompt": ["a", "b"], "day": [datetime.date(2020, 1, 2), None]})
    frame.assign(count=np.array([1, 2], "int8"), share=[0.5, None]).to_parquet("t.parquet")
    assert batch("t.parquet", "-o", "o.parquet").status == 0
    before = pd.read_parquet("t.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("o.parquet")[list(before)], before)
    records = batch("t.parquet").records
    assert [(each["day"], each["share"]) for each in records] == [("2020-01-02", 0.5), (None, None)]


def test_a_table_with_one_column_needs_no_flag(batch, asked):
    Path("t.csv").write_text('text\n"a\nb"\n')
    assert batch("t.csv").records[0]["input_text"] == "a\nb"
    assert batch(stdin='{"question": "c"}').status == 0
    assert asked == ["a\nb", "c"]


@pytest.mark.parametrize("name", ["o.csv", "o.jsonl"])
def test_running_again_costs_only_the_rows_that_need_it(batch, asked, name):
    def cost(*rows, n=2, status=0):
        asked.clear()
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        outcome = batch("-o", name, "--keep-going", "--seed", 1, "-n", n, stdin="\n".join(lines))
        assert outcome.status == status, outcome.err
        return list(asked)

    a, b, c, d = ({"prompt": text, "choices": ["a"]} for text in "abcd")
    cut = {"prompt": "cut", "ignore_eos": True}
    assert cost(a, cut, "{oops", a, b, status=1) == ["a", "cut", "a", "b"]
    assert cost(a, cut, c, a, b) == ["c"]
    assert cost(a, cut, c, a, b) == []
    assert cost(a, cut, c, a, b, n=3) == ["cut"]
    assert cost(d, b, a, cut) == ["d"]
    assert [row["prompt"] for row in table(name)] == ["d", "b", "a", "cut"]
    assert cost(a, cut, c, a, b, n=999) == ["cut"]  # and nothing that had gone was lost
    assert cost(a, cut, c, a, b, n=9999) == []  # it is n_ctx that cuts it now
    Path(name).unlink()
    assert cost(a) == ["a"]


def test_a_gap_among_a_rows_options_does_not_have_it_asked_again(batch, asked):
    row = '{"prompt": "cut", "ignore_eos": true, "max_tokens": NaN, "regex": NaN}'
    for _ in range(2):
        assert batch("-o", "o.jsonl", stdin=row).status == 0
    assert asked == ["cut"]


@pytest.mark.parametrize("name", ["o.csv", "o.jsonl"])
def test_an_interrupted_second_run_keeps_the_file_and_its_new_answers(
    batch, asked, monkeypatch, name
):
    batch("-o", name, stdin="a\nb\nc")
    before, real = Path(name).read_bytes(), pl.LLM.map

    def interrupted(*given, **keywords):
        yield next(real(*given, **keywords))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pl.LLM, "map", interrupted)
        assert batch("-o", name, stdin="x\ny\nc").status == 130
    assert Path(name).read_bytes() == before
    asked.clear()
    assert (batch("-o", name, stdin="x\ny\nc").status, asked) == (0, ["y"])


def test_another_column_may_change_for_nothing_and_an_edited_output_is_safe(batch, asked):
    flags = ["-o", "o.csv", "--column", "body"]
    for note in "xy":
        assert batch(*flags, stdin=f"note,body\n{note},a\n").status == 0
        assert (table("o.csv")[0]["note"], asked) == (note, ["a"])
    assert "other options" in batch(*flags, "-s", "Hi", stdin="note,body\ny,a\n").refusal
    Path("o.csv").write_text("mine")
    assert "edited" in batch(*flags, stdin="note,body\ny,a\n").refusal
    Path("p.csv.resume").write_text("mine")
    assert "in the way" in batch("-o", "p.csv", stdin="a").refusal
    assert Path("o.csv").read_text() == Path("p.csv.resume").read_text() == "mine"
    Path("o.csv").rename("q.csv")
    Path("o.csv").touch()
    assert (batch(*flags, stdin="note,body\ny,a\n").status, asked) == (0, ["a"])
    assert "not written by this command" in batch("-o", "q.csv", stdin="a").refusal


def test_embeddings_resume(cli, asked, monkeypatch):
    monkeypatch.setattr(work, "_GROUP", 2)
    texts = ["the cat", "a dog", "rain " * 600, "", "sat"]
    Path("t.csv").write_text(as_csv([["id", "body"], *enumerate(texts)]))
    flags = ["embed", "-m", bert_file(), "--threads", 1, "-i", "t.csv", "--column", "body"]
    assert "line 4 is 602 tokens" in cli(*flags, "-o", "v.npy").refusal
    assert len(np.load("v.npy")) == 2
    asked.clear()
    assert (cli(*flags, "-o", "v.npy", "--truncate").status, asked) == (0, texts[2:])
    with pl.Embedder(bert_file(), threads=1) as embedder:
        np.testing.assert_allclose(
            np.load("v.npy"), embedder.embed(texts, truncate=True), atol=2e-3
        )
    assert "other options" in cli(*flags, "-o", "v.npy", "--no-normalize").refusal
    for name in ("v.parquet", "v.csv"):
        assert cli(*flags, "-o", name, "--truncate").status == 0
    frame, spelled = pd.read_parquet("v.parquet"), [row["embedding"] for row in table("v.csv")]
    assert list(frame["body"]) == texts
    np.testing.assert_array_equal(
        np.float32(list(map(json.loads, spelled))), list(frame["embedding"])
    )


def test_classify_and_rerank_pass_columns_on(cli):
    path, texts = bert_head_file(("good", "bad"))[0], ["the cat sat", "rain", "a dog"]
    Path("t.csv").write_text(as_csv([["label", "body"], *enumerate(texts)]))
    flags = ["--threads", 1, "-i", "t.csv", "--column", "body"]
    records = cli("classify", "-m", path, *flags, "--json").records
    assert [(each["input_label"], each["text"]) for each in records] == [
        *zip("012", texts, strict=True)
    ]
    assert cli("classify", "-m", path, *flags, "-o", "o.csv").status == 0
    assert [row["label"] for row in table("o.csv")] == [each["label"] for each in records]
    with pl.Reranker(path := bert_head_file()[0], threads=1) as reranker:
        best = [(str(index), text) for index, _, text in reranker.rank("cat", texts)]
    for top in (3, 2):
        assert cli("rerank", "cat", "-m", path, *flags, "-o", "r.tsv", "--top", top).status == 0
        assert [(row["label"], row["body"]) for row in table("r.tsv")] == best[:top]


def test_habits_from_other_tools(cli, tiny, monkeypatch):
    monkeypatch.setenv("PYLLAMA_MODEL", tiny[1])
    flags = [*tiny[2:], "--temperature", 0, "-n", 9]
    short = cli("run", *flags, "-s", "Be brief.", "Hi")
    assert (
        short
        == cli("run", *tiny, *flags, "--system", "Be brief.", "Hi")
        != cli("run", *flags, "Hi")
    )
    assert "gone.gguf" in cli("run", "-m", "./gone.gguf", "Hi").refusal
    assert cli("run", *flags, "--schema", '{"const": 7}', "--json", "Hi").records[0]["value"] == 7
    assert "taken its quotes" in cli("run", "--schema", "{const: 7}", "Hi").refusal
    assert "gone.json" in cli("run", "--schema", "gone.json", "Hi").refusal
    for command in ("run", "chat", "batch"):
        assert re.search(
            r" 9 tokens, [1-9][\d,.]* tokens/s", cli(command, *flags, "--verbose", stdin="Hi").err
        )
