"""Seeded damage to tables and to outputs. The quick runs are the first steps of the full ones."""

import datetime
import io
import json
import random
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
from encoders.tiny_heads import bert_file
from fuzz.mutations import damaged_bytes, damaged_json
from support import run_python

import pyllama as pl
from pyllama.cli import models
from pyllama.cli.tables import reading
from pyllama.cli.tables.rows import as_text

HOUR = 3600
FULL = [pytest.mark.slow, pytest.mark.timeout(HOUR)]
MARKS = [*b',;\t"\r\n\\[]{}: \0\xff', *"\ufeff\u2028".encode()]
PHRASES = [b"sep=;\n", b'sep=""\n', b"body", b"\\ud800", b"NaN", b"1e999", b"9" * 5000, b"[" * 5000]
FRAME = pd.DataFrame(
    {
        "id": [1, 2, 3],
        "body": ['Caf\u00e9, "two"\nlines', "a;b", None],
        "day": [datetime.date(2020, 1, 2)] * 3,
        "tags": [["a"], [], None],
    }
)
TABLES = {
    "csv": lambda: FRAME.to_csv().encode(),
    "tsv": lambda: FRAME.to_csv(sep="\t").encode(),
    "json": lambda: FRAME.to_json(orient="records", date_format="iso", indent=1).encode(),
    "jsonl": lambda: FRAME.to_json(orient="records", date_format="iso", lines=True).encode(),
    "parquet": lambda: FRAME.to_parquet(compression=None),
}


def damaged(chance, data):
    for _ in range(chance.choice([1, 1, 2, 5])):
        start = chance.randrange(len(data) + 1)
        stop = start + chance.choice([0, 0, 1, 9])
        new = chance.choice([bytes([chance.choice(MARKS)])] * 3 + [chance.choice(PHRASES), b""])
        marked = data[:start] + new + data[stop:]
        data = chance.choice([marked, damaged_bytes(chance, data, len(data), [])])
    return data


def read_damaged(kind, count):
    whole, outcomes = TABLES[kind](), Counter()
    for seed in range(count):
        chance, start = random.Random(seed), time.process_time()
        file = io.BytesIO(damaged(chance, whole))
        file.name = chance.choice([f"t.{kind}"] * 3 + ["t", "t.csv", "t.json"])
        encoding = chance.choice(["utf-8"] * 8 + ["utf-16", "cp1252"])
        try:
            for row in reading.read(file, encoding, None, chance.choice([[], ["body"]])).rows:
                assert all(isinstance(as_text(cell), str) for cell in row.cells.values()), seed
            outcomes["read"] += 1
        except pl.InvalidArgumentError:
            outcomes["refused"] += 1
        assert time.process_time() - start < 5, seed
    assert min(outcomes["read"], outcomes["refused"]) > count / 50, kind
    print(kind, outcomes.total())


@pytest.mark.parametrize("count", [300, pytest.param(20_000, marks=FULL)])
def test_any_bytes_give_rows_or_a_clear_error(count):
    """In a child, since pyarrow is native code."""
    script = f"""
        import contextlib, io
        from cli.test_cli_fuzz import TABLES, read_damaged
        with contextlib.redirect_stderr(io.StringIO()):  # notes about titles
            for kind in TABLES:
                read_damaged(kind, {count})
    """
    assert run_python(script, timeout=HOUR).splitlines() == [f"{kind} {count}" for kind in TABLES]


def damaged_line(chance, data):
    """It is still JSON, as an editor or a script would leave it."""
    lines = data.splitlines()
    at = chance.randrange(len(lines))
    lines[at] = json.dumps(damaged_json(chance, json.loads(lines[at]), [])).encode()
    return b"\n".join([*lines, b""])


def damaged_content(chance, data):
    """Most of a small database is zeros."""
    at = chance.choice([at for at, byte in enumerate(data) if byte])
    return data[:at] + damaged_bytes(chance, data[at:], 1, [])


@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=FULL)])
@pytest.mark.parametrize(
    ("name", "victim", "damage"),
    [
        ("o.jsonl", "o.jsonl", damaged),
        ("o.jsonl", "o.jsonl", damaged_line),
        ("o.csv", "o.csv.resume", damaged_content),
        ("o.npy", "o.npy.resume", damaged_content),
    ],
)
def test_a_damaged_output_resumes_or_is_refused_and_kept(
    cli, llm, monkeypatch, name, victim, damage, count
):
    monkeypatch.setattr(models, "open_llm", lambda *_, **__: nullcontext(llm))
    command = ["batch", "-n", 2, "--temperature", 0]
    if name == "o.npy":
        command = ["embed", "-m", bert_file(), "--threads", 1]
    assert cli(*command, "-o", name, stdin="a\nb\na").status == 0
    files, statuses = {path: path.read_bytes() for path in Path().iterdir()}, set()
    for seed in range(count):
        for path in Path().iterdir():
            path.unlink()
        for path, data in files.items():
            path.write_bytes(damage(random.Random(seed), data) if path.name == victim else data)
        before = Path(name).read_bytes()
        outcome = cli(*command, "-o", name, stdin="a\nb\na")
        statuses.add(outcome.status)
        if outcome.status:
            assert name in outcome.err.splitlines()[-1], seed
            assert Path(name).read_bytes() == before, seed
        elif name == victim:
            records = map(json.loads, Path(name).read_bytes().splitlines())
            assert [(each["index"], each["prompt"]) for each in records] == [*enumerate("aba")]
        else:
            assert Path(name).read_bytes() == before, seed
    assert statuses == {0, 1}
